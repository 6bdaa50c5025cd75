# Exported from notebooks/upkeep/01_versions.md; last synced as 85ae3a72c19d.
"""The `ascend-ref` command. A subcommand's module is imported only when it is asked for."""

import argparse
import importlib
import sys

COMMANDS = {
    "doctor": ("ascend_ref.upkeep.doctor", "check this installation and say how to fix it"),
    "selfcheck": ("ascend_ref.selfcheck", "check a device's operators against the reference"),
    "drift": ("ascend_ref.upkeep.drift", "list what breaks in a plugin between two vLLMs"),
    "bump": ("ascend_ref.upkeep.bump", "move this project to a new vLLM, CANN or PTA"),
}


def main(argv: list[str] | None = None) -> int:
    """Hand the arguments after the subcommand's name to its module's `main`."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="ascend-ref", description="Tools for ascend_ref.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    module, _ = COMMANDS[parser.parse_args(argv[:1]).command]
    status: int = importlib.import_module(module).main(argv[1:])
    return status


if __name__ == "__main__":
    sys.exit(main())
