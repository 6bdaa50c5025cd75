"""bump on a copy of this project's own files, and the rule that makes it enough."""

import re
import shutil
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement

from ascend_ref.cli import main
from ascend_ref.upkeep.bump import DERIVED, VERSIONS, spellings
from ascend_ref.versions import PINNED
from tools.cells import ROOT

PINS = {
    PINNED.vllm_version,
    PINNED.vllm_requirement,
    PINNED.vllm_main_commit,
    PINNED.torch_version,
    PINNED.pta_version,
    PINNED.cann_version,
}
PIN = re.compile(rf"(?<![\d.])({'|'.join(map(re.escape, PINS))})(?!\.?\d)")
DERIVED_FILES = [path for pattern in DERIVED for path in ROOT.glob(pattern)]


def test_no_pinned_version_is_typed_by_hand():
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(listing, cwd=ROOT, capture_output=True, text=True).stdout.splitlines()
    typed = []
    for path in [ROOT / name for name in names] or DERIVED_FILES:
        # Measurements keep the versions that they were made with.
        is_record = path.is_relative_to(ROOT / "benchmarks") and path.suffix == ".json"
        is_record |= path == ROOT / "docs/performance.md"  # which is drawn from them
        if not path.is_file() or path == ROOT / VERSIONS or is_record:
            continue
        text = path.read_text(encoding="utf-8", errors="replace")
        for spelling in spellings(PINNED) if path in DERIVED_FILES else ():
            text = text.replace(spelling, "")
        typed += [f"{path.relative_to(ROOT)}: {match[0]}" for match in PIN.finditer(text)]
    assert typed == []


def test_the_package_requires_the_pinned_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8-sig"))["project"]
    assert PINNED.vllm_requirement in project["dependencies"]
    assert f"torch-npu=={PINNED.pta_version}" in project["optional-dependencies"]["npu"]


@pytest.fixture
def checkout(publish, tmp_path, monkeypatch):
    root = tmp_path / "checkout"
    for path in (ROOT / VERSIONS, *DERIVED_FILES):
        (root / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path.relative_to(ROOT))
    (root / "ascend_ref/__init__.py").write_text("from vllm import Old")
    for version, torch, body in (
        (PINNED.vllm_version, PINNED.torch_version, "class Old: ..."),
        ("7.3.0", "8.1.0", ""),
        ("7.3.1", "8.1.0", ""),
    ):
        stamp = f"__version__ = version = '{version}'\n__commit_id__ = commit_id = 'gabc123def'"
        files = {"vllm/__init__.py": body, "vllm/_version.py": stamp}
        publish("vllm", version, files, f"Requires-Dist: torch=={torch}\n")
    publish("torch_npu", PINNED.pta_version, {}, f"Requires-Dist: torch=={PINNED.torch_version}\n")
    publish("torch_npu", "8.1.0.post1", {}, "Requires-Dist: torch==8.1.0.*\n\nInstall CANN 20.1.0")
    monkeypatch.chdir(root / "ascend_ref")
    return root


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_bump_moves_everything_and_reports_drift(checkout, capsys):
    pyproject, before = checkout / "pyproject.toml", contents(checkout)
    command = ["bump", "--vllm", "7.3.0", "--pta", "8.1.0.post1", "--cann", "20.1.RC1"]
    assert main([*command, "--dry-run"]) == 1
    assert contents(checkout) == before

    pyproject.write_bytes(before[pyproject].replace(b"\n", b"\r\n"))
    assert main(command) == 1
    out = capsys.readouterr().out
    assert '+vllm_version = "7.3.0"' in out and "import removed: vllm.Old" in out
    assert tomllib.loads((checkout / VERSIONS).read_text()) == {
        **{"vllm_version": "7.3.0", "vllm_oldest": "7.2", "vllm_main_commit": "abc123def"},
        **{"torch_version": "8.1.0", "pta_version": "8.1.0.post1", "cann_version": "20.1.RC1"},
    }
    assert not any(PIN.search(text.decode()) for text in contents(checkout).values())
    assert pyproject.read_bytes().count(b"\r\n") == before[pyproject].count(b"\n")
    needs = map(Requirement, tomllib.loads(pyproject.read_text())["project"]["dependencies"])
    window = next(need.specifier for need in needs if need.name == "vllm")
    assert list(window.filter(["7.1.9", "7.2.0", "7.3.5", "7.4.0"])) == ["7.2.0", "7.3.5"]

    respaced = (checkout / VERSIONS).read_text().replace(" = ", "\t=\t").replace('"', "'")
    (checkout / VERSIONS).write_text(respaced, encoding="utf-8-sig", newline="\r\n")
    assert main(["bump", "--vllm", "7.3.1"]) == 0
    pins = tomllib.loads((checkout / VERSIONS).read_text("utf-8-sig"))
    assert (pins["vllm_oldest"], pins["vllm_version"]) == ("7.2", "7.3.1")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--vllm", "7.3.0"], "needs torch 8.1.0, but PTA"),
        (["--vllm", "7.3.0", "--pta", "8.1.0.post1", "--cann", "19.0.0"], "asks for CANN 20.1.0"),
        (["--vllm", "main"], "not a release number"),
        (["--cann", '1.0.0"'], "not a CANN version"),
    ],
)
def test_a_set_that_cannot_be_installed_changes_nothing(checkout, capsys, arguments, cause):
    before = contents(checkout)
    assert main(["bump", *arguments]) == 2
    assert cause in capsys.readouterr().err
    assert contents(checkout) == before
