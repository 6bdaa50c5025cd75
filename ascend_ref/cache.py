# Exported from notebooks/devices/03_placeholder_cann.md; last synced as 766fc8f05971.
"""Where this user's compiled code is kept, out of any other user's reach."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


def own_folders() -> Iterator[Path]:
    """The cache in the home, then one among the temporary files. Either may be read-only."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    for folder in (home / "ascend_ref", Path(tempfile.gettempdir(), f"ascend_ref-{os.getuid()}")):
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if {folder.lstat().st_uid, folder.stat().st_uid} != {os.getuid()}:
                continue
            if folder.stat().st_mode & 0o022:
                folder.chmod(0o700)
        except OSError:
            continue
        yield folder
