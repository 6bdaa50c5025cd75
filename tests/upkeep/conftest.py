"""Made-up releases, served to pip from a folder."""

import os
import zipfile

import pytest


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """A function that puts a wheel where pip, and an empty cache, will look for it."""
    index = tmp_path / "index"
    index.mkdir()
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def publish(name, version, files, metadata=""):
        info = f"{name}-{version}.dist-info"
        path = index / f"{name}-{version}-py3-none-any.whl"
        with zipfile.ZipFile(path, "w") as wheel:
            header = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            wheel.writestr(f"{info}/METADATA", header + metadata)
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
            for file, text in files.items():
                wheel.writestr(file, text)
        return path

    return publish
