"""The IPython extension that every chapter loads first: `%load_ext tools.notebook`."""

import gc
import importlib
import os
from pathlib import Path
from typing import Any

from tools.cells import LiterateError
from tools.environment import GC_THRESHOLD, IN_PROCESS, LOOPBACK, QUIET
from tools.literate import exported_module

FIGURE_STYLE = Path(__file__).with_name("matplotlibrc")


def load_ipython_extension(shell: Any) -> None:
    os.environ.update({**QUIET, **os.environ, **LOOPBACK, **IN_PROCESS})
    gc.set_threshold(GC_THRESHOLD)
    os.environ["MATPLOTLIBRC"] = str(FIGURE_STYLE)
    first_seen: dict[str, str] = {}  # Python imports a module once, whatever happens to its file

    def export(line: str, cell: str) -> None:
        """Never run the cell: import the module it went into, and bind that module's names."""
        name = line.strip()
        module = exported_module(name)
        if (
            module is None
            or first_seen.setdefault(name, module.body) != module.wanted
            or cell.strip() not in (saved.source.strip() for saved in module.notebook.cells)
        ):
            raise LiterateError(f"{name} is stale: save, run `make export`, restart the kernel")
        dotted = name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        names = vars(importlib.import_module(dotted))
        shell.push({key: value for key, value in names.items() if not key.startswith("__")})

    shell.register_magic_function(export, "cell")
