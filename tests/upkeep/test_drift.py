"""drift never runs a plugin, so running one is an independent oracle."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ascend_ref.cli import main
from ascend_ref.upkeep.drift import drift, notebook_line
from ascend_ref.upkeep.plugin import Module
from ascend_ref.upkeep.releases import obtain
from tools.cells import ROOT
from tools.literate import where

TEXT = Path(__file__).with_name("drift_cases.txt").read_text(encoding="utf-8")
CASES = {
    name: body.replace("THIS", name).split("--- plugin\n")
    for name, body in (case.split("\n", 1) for case in TEXT.split("\n=== ")[1:])
}
HELPERS = """
import vllm
from packaging.version import Version
def vllm_version_is(wanted):
    found = vllm.__version__
    return Version(found) == Version(wanted)
def at_least(wanted):
    return Version(vllm.__version__) >= Version(wanted)
IS_OLD = not at_least("1.1")
"""


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    return root


def vllm(version, **modules):
    stamp = f"__version__ = '{version}'\n__version_tuple__ = ({version.replace('.', ', ')})"
    modules |= {"__init__": "from ._version import __version__, __version_tuple__"}
    return {f"vllm/{name}.py": text for name, text in {**modules, "_version": stamp}.items()}


@pytest.fixture(scope="module")
def upgrade(tmp_path_factory):
    root = tmp_path_factory.mktemp("with space é")
    for version, other in (("1.0.0", "+"), ("1.1.0", "-")):
        modules = {
            name: "\n".join(line[1:] for line in diff.split("\n") if line[:1] != other)
            for name, (diff, _) in CASES.items()
        }
        files = vllm(version, **modules, elsewhere="class Spec: ...")
        write(root / version, {**files, "torch/nn.py": "class Module: ..."})
    plugin = {f"plugin/{name}.py": source for name, (_, source) in CASES.items()}
    plugin |= {"plugin/__init__.py": "", "plugin/versions.py": HELPERS}
    plugin["plugin/only_for_old_module.py"] = "from vllm.guarded_by_versions import gone"
    write(root, plugin)
    return root, drift(root / "plugin", str(root / "1.0.0"), str(root / "1.1.0"))


@pytest.mark.parametrize("name", CASES)
def test_findings_match_what_happens_when_the_plugin_runs(upgrade, name):
    root, findings = upgrade
    lines = enumerate(CASES[name][1].split("\n"), 1)
    kind = r"# ([\w -]+ (?:removed|changed|method|signature|renamed|member))(?: -> (.+))?$"
    marks = {number: mark for number, line in lines if (mark := re.search(kind, line))}
    found = [finding for finding in findings if finding.file == f"plugin/{name}.py"]
    assert [(f.line, f.kind) for f in found] == [(line, mark[1]) for line, mark in marks.items()]
    for finding in found:
        assert finding.symbol.startswith(f"vllm.{name}.")
        assert marks[finding.line][2] in (None, finding.suggestion)

    def runs_on(version):
        command = [sys.executable, "-Bc", f"import plugin.{name}"]
        environment = {"PYTHONPATH": str(root / version)}
        return not subprocess.run(
            command, cwd=root, env=environment, capture_output=True
        ).returncode

    assert runs_on("1.0.0")
    assert runs_on("1.1.0") == (not found)


def test_a_module_that_only_the_old_version_imports_is_not_reported(upgrade):
    assert {Path(finding.file).stem for finding in upgrade[1]} <= set(CASES)


def test_releases_are_fetched_once_and_never_run(publish, tmp_path, capsys):
    bomb = f"open({str(tmp_path / 'ran')!r}, 'w')\n"
    old = publish("vllm", "1.0.0", vllm("1.0.0", a=bomb + "def f(x): ...") | {"vllm/_C.so": ""})
    new = publish("vllm", "1.1.0", vllm("1.1.0", a=bomb + "def f(x, y): ..."))
    source = "\ufefffrom vllm.a import f\r\nf('é')\r\n" + bomb
    plugin = write(tmp_path, {"p/__init__.py": source}) / "p"
    assert main(["drift", str(plugin), "--from", "1.0.0", "--to", str(new), "--json"]) == 1
    [finding] = json.loads(capsys.readouterr().out)
    assert (finding["file"], finding["line"], finding["symbol"]) == ("p/__init__.py", 2, "vllm.a.f")
    assert (finding["old"], finding["new"]) == ("f(x)", "f(x, y)")

    old.unlink()
    assert main(["drift", str(plugin), "--from", "v1.0", "--to", "1.0.0"]) == 0
    assert not (tmp_path / "ran").exists()
    assert not list(tmp_path.glob("cache/**/*.so"))


def test_a_release_is_fetched_when_the_home_cannot_be_written(publish, tmp_path, monkeypatch):
    publish("vllm", "1.0.0", vllm("1.0.0", a="x = 1"))
    (tmp_path / "cache").touch()  # no folder can be made under it, even by root
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    package = obtain("1.0.0", tmp_path / "unused").package
    assert (package / "a.py").read_text() == "x = 1"
    assert package.relative_to(tmp_path.resolve()).parts[0].startswith("ascend_ref-")


def test_an_untagged_checkout_is_newer_than_any_release(tmp_path):
    source = (
        "from plugin.versions import IS_OLD\nif IS_OLD:\n import vllm.a\nelse:\n import vllm.a.b"
    )
    write(tmp_path, {"plugin/versions.py": HELPERS, "plugin/uses.py": source})
    old = write(tmp_path / ".old", vllm("1.0.0", a=""))
    main_branch = write(tmp_path / ".main", {"vllm/__init__.py": "__version__ = 'dev'"})
    assert [finding.line for finding in drift(tmp_path, str(old), str(main_branch))] == [5]


@pytest.mark.parametrize(
    ("folder", "old", "cause"),
    [
        ("missing", "good", "not a folder with Python files"),
        ("broken", "good", "cannot parse broken/__init__.py"),
        ("plugin", "main", "not a release number, a wheel or a checkout"),
        ("plugin", "7.7.7", "pip could not fetch vllm 7.7.7"),
        ("plugin", "plugin", "holds no vllm package"),
        ("plugin", "plugin/__init__.py", "is not a wheel"),
    ],
)
def test_could_not_check(publish, tmp_path, monkeypatch, capsys, folder, old, cause):
    write(tmp_path, {"plugin/__init__.py": "", "broken/__init__.py": "def ("})
    write(tmp_path / "good", vllm("1.0.0"))
    monkeypatch.chdir(tmp_path)
    assert main(["drift", folder, "--from", old, "--to", "good"]) == 2
    assert cause in capsys.readouterr().err


def test_notebook_lines_agree_with_the_exporter():
    module = Module.read(ROOT / "ascend_ref/versions.py", ROOT)
    lines = [n for n, text in enumerate(module.text.split("\n"), 1) if "return" in text]
    for line in lines[-5:]:
        assert notebook_line(module, line, ROOT) == where(f"{module.file}:{line}")
