# Exported from notebooks/upkeep/01_versions.md; last synced as 5892ef69bcb1.
"""The versions of vLLM, torch, torch_npu and CANN that this release is built for."""

import tomllib
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Versions:
    """The contents of versions.toml."""

    vllm_version: str
    vllm_oldest: str  # the older minor release of the supported window
    vllm_main_commit: str
    torch_version: str
    pta_version: str
    cann_version: str


VERSIONS_FILE = Path(__file__).with_name("versions.toml")
PINNED = Versions(**tomllib.loads(VERSIONS_FILE.read_text(encoding="utf-8-sig")))
