"""The start-up check and doctor, in made-up installations that hold nothing else."""

import json
import subprocess
import sys

import pytest

from ascend_ref.upkeep import doctor
from ascend_ref.versions import PINNED
from tools.cells import ROOT

START = "from ascend_ref.versions import require_supported_vllm as check; check()"
DOCTOR = "import sys; from ascend_ref.cli import main; sys.exit(main(['doctor']))"
OLDEST, NEWEST = PINNED.vllm_oldest, PINNED.vllm_version


def install(site, name, version, plugin=None, requires=""):
    info = site / f"{name}-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n{requires}")
    if plugin:
        (info / "entry_points.txt").write_text(f"[vllm.platform_plugins]\n{plugin} = x:y")
    else:
        (site / name).mkdir()
        (site / name / "__init__.py").touch()
    return info


@pytest.fixture
def site(tmp_path):
    site = tmp_path / "site"
    install(site, "ascend_ref", "0.1", plugin="ascend_ref")
    (site / "ascend_ref").symlink_to(ROOT / "ascend_ref")
    return site


def run(code, site, *options, **environment):
    environment |= {"PYTHONPATH": str(site), "ASCEND_REF_DEVICE": "host"}
    command = [sys.executable, "-S", *options, "-c", code]
    done = subprocess.run(command, cwd=site.parent, env=environment, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(
    "version", [f"{OLDEST}.7", f"{OLDEST}.0rc2.dev5+gabc", f"{NEWEST}+empty", f"{NEWEST}.post1"]
)
def test_any_build_inside_the_window_starts(site, version):
    install(site, "vllm", version)
    assert run(START, site) == (0, "")


@pytest.mark.parametrize("version", ["0.9.2", "0.3.6", "77.0.0+cpu"])
def test_a_vllm_outside_the_window_gets_one_message(site, version):
    install(site, "vllm", version)
    status, message = run(START, site)
    assert status == 1
    assert f"found vLLM {version}," in message
    assert f'pip install "{PINNED.vllm_requirement}"' in message


def test_an_untagged_build_can_be_named(site):
    install(site, "vllm", "0.1.dev1+gabc")
    assert f"export VLLM_VERSION={NEWEST}" in run(START, site)[1]
    assert run(START, site, VLLM_VERSION=NEWEST) == (0, "")
    assert "unset VLLM_VERSION" in run(START, site, VLLM_VERSION="latest")[1]


def test_a_shadowing_folder_is_named_unless_it_is_the_editable_install(site):
    info = install(site, "vllm", NEWEST)
    (checkout := site.parent / "vllm").mkdir()
    assert f"{checkout} is unused" in run(DOCTOR, site, "-P")[1]
    (checkout / "__init__.py").write_text("raise ImportError")
    for status, message in (run(START, site), run(DOCTOR, site, "-P")):
        assert status == 1 and f"{checkout} shadows" in message
    (info / "direct_url.json").write_text(json.dumps({"url": site.parent.as_uri()}))
    assert run(START, site) == (0, "")


def test_doctor_passes_a_healthy_installation_then_finds_each_fault(site):
    install(site, "vllm", NEWEST)
    install(site, "torch", PINNED.torch_version)
    status, screen = run(DOCTOR, site)
    assert status == 0 and "host: ASCEND_REF_DEVICE=host" in screen
    assert "unset VLLM_PLUGINS" in run(DOCTOR, site, VLLM_PLUGINS="other")[1]

    install(site, "vllm_ascend", "1.0", plugin="ascend")
    install(site, "torch_npu", PINNED.pta_version)
    (site / "torch/__init__.py").write_text("raise ImportError('no libhccl.so')")
    status, screen = run(DOCTOR, site)
    assert status == 1 and len(screen.splitlines()) < 24
    for advice in ("pip uninstall vllm_ascend", "pip uninstall torch-npu", "no libhccl.so"):
        assert advice in screen


def test_doctor_works_with_neither_vllm_nor_torch(site):
    status, screen = run(DOCTOR, site)
    assert status == 1
    assert "FIX vLLM     not installed" in screen and "FIX torch    not installed" in screen


def test_doctor_reads_the_files_that_huaweis_installers_leave(tmp_path, monkeypatch):
    def problems():
        checks = doctor.check_toolchain(needs_card=True, ascend=tmp_path)
        return {check.subject: check.remedy for check in checks if check.remedy}

    install(tmp_path, "torch", PINNED.torch_version, requires="Requires-Dist: nvidia-cudnn")
    install(tmp_path, "torch_npu", "1.0.0")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "cann"))
    assert set(problems()) == {"torch", "PTA", "driver", "CANN"}
    for name, text in (
        ("driver/version.info", "Version=25.0.rc1\n"),
        ("cann/aarch64-linux/ascend_toolkit_install.info", f"a=b\nversion={PINNED.cann_version}"),
    ):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert set(problems()) == {"torch", "PTA"}


def test_the_commands_import_neither_vllm_nor_torch():
    code = "import sys, ascend_ref.upkeep.bump, ascend_ref.upkeep.doctor; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {"vllm", "torch"} & set(loaded)
