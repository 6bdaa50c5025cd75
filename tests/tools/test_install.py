"""The package as a user gets it: installed by pip, far from the checkout."""

import os
import pickle
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import torch

from tools import oracle, tiny
from tools.cells import ROOT
from tools.environment import LOOPBACK

# No __main__ guard, and torch's threads are already running when vLLM forks its engine.
SCRIPT = """
import pickle, sys, torch
from vllm import LLM, SamplingParams
from vllm.platforms import current_platform

torch.ones(1 << 22).exp().sum()
sampling = SamplingParams(temperature=0, max_tokens=4, logprobs=3, ignore_eos=True)
(output,) = LLM(sys.argv[1]).generate("Hello there", sampling)
with open("result.pickle", "wb") as result:
    pickle.dump((sys.modules[type(current_platform).__module__].__file__, output), result)
"""


def contents(package):
    files = (path for path in package.rglob("*") if path.is_file())
    return {p.relative_to(package): p.read_bytes() for p in files if "__pycache__" not in p.parts}


def test_a_wheel_and_a_git_url_install_a_working_backend(tmp_path):
    ours = ("ASCEND_REF", "PYTHONPATH", "VLLM_", "OMP_")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(ours)}

    def run(*command, cwd=tmp_path):
        subprocess.run(command, cwd=cwd, env=variables | LOOPBACK, check=True, timeout=600)

    source = tmp_path / "source"
    shutil.copytree(ROOT / "ascend_ref", source / "ascend_ref")
    for path in ROOT.iterdir():
        if path.is_file() and path.name != ".git":
            shutil.copy(path, source)
    run("git", "init", "-q", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=T", "-c", "user.email=t@t.invalid", "commit", "-qm.", cwd=source)

    # A new environment that borrows every package of this one, except the editable ascend_ref.
    home, borrowed = tmp_path / "environment", tmp_path / "borrowed"
    venv.create(home, symlinks=True)
    (site,) = home.glob("lib/*/site-packages")
    borrowed.mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "ascend_ref" not in path.name:
            (borrowed / path.name).symlink_to(path)
    (site / "borrowed.pth").write_text(str(borrowed))

    pip = (home / "bin/python", "-m", "pip", "--quiet")
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")
    run(*pip, "wheel", *offline, source)
    (wheel,) = tmp_path.glob("*.whl")
    for origin in (wheel, f"git+{source.as_uri()}"):
        run(*pip, "install", *offline, "--force-reinstall", origin)
        assert contents(site / "ascend_ref") == contents(ROOT / "ascend_ref")
    run(home / "bin/ascend-ref", "--help")

    # Both gave the same files, so one engine speaks for both.
    shutil.rmtree(source)
    (tmp_path / "generate.py").write_text(SCRIPT)
    run(home / "bin/python", "generate.py", tiny.tiny_model())
    platform_file, output = pickle.loads((tmp_path / "result.pickle").read_bytes())
    assert Path(platform_file).is_relative_to(site / "ascend_ref")
    assert oracle.worst_error(tiny.tiny_model(), output) <= oracle.TOLERANCE[torch.bfloat16]
