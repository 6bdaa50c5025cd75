# Exported from notebooks/upkeep/05_uses.md; last synced as 50284eda764b.
"""Ask the type checker ty, as an editor would, what is wrong and where a name is defined."""

import ast
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

from ty import find_ty_bin

from ascend_ref.upkeep.releases import UpkeepError

SETTINGS = """
[environment]
root = ["plugin", "plugin/src"]
extra-paths = ["libraries"]
python = "empty"
python-version = "{}.{}"
python-platform = "linux"
[analysis]
respect-type-ignore-comments = false
"""
# A class with an unknown base may have any attribute, and most of vLLM's have one of these three.
OPEN = "from typing import Any, dataclass_transform\ndef __getattr__(name: str) -> Any: ...\n"
RECORD = "@dataclass_transform()\nclass {}:\n def __init_subclass__(cls, **options): ...\n"
STUBS = {
    "torch/__init__.pyi": OPEN + "from . import nn as nn",
    "torch/nn/__init__.pyi": OPEN + "class Module:\n def __call__(self, *a, **k) -> Any: ...",
    "msgspec/__init__.pyi": OPEN + RECORD.format("Struct"),
    "pydantic/__init__.pyi": OPEN + "class BaseModel:\n def __init__(self, **fields): ...",
    "pydantic/dataclasses.pyi": OPEN
    + "@dataclass_transform()\ndef dataclass(cls=None, **options): ...",
}


@dataclass(frozen=True)
class Diagnostic:
    rule: str
    start: tuple[int, int]  # line and column, counted as the ast module counts them
    end: tuple[int, int]
    message: str


class Checker:
    """A language server over a copy of a plugin, with one vLLM and no other library in sight."""

    def __init__(self, folder: Path, package: Path, texts: dict[str, str]) -> None:
        self.folder, self.package, self.texts = folder.resolve(), package, texts
        files = {f"plugin/{file}": text for file, text in texts.items()}
        files |= {f"libraries/{file}": text for file, text in STUBS.items()}
        files |= {"ty.toml": SETTINGS.format(*sys.version_info), "plugin/src/.keep": ""}
        files["empty/lib/python{}.{}/site-packages/.keep".format(*sys.version_info)] = ""
        for file, text in files.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(text, encoding="utf-8")
        (folder / "libraries/vllm").symlink_to(package)
        self.server = subprocess.Popen(
            [find_ty_bin(), "server"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=folder,
            env={},
        )
        offers = {"general": {"positionEncodings": ["utf-8"]}, "textDocument": {"diagnostic": {}}}
        folders = [{"uri": self.folder.as_uri(), "name": "drift"}]
        self.ask("initialize", workspaceFolders=folders, capabilities=offers)
        self.send(method="initialized", params={})

    def send(self, **message: Any) -> None:
        assert self.server.stdin
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        self.server.stdin.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        self.server.stdin.flush()

    def ask(self, method: str, **params: Any) -> Any:
        assert self.server.stdout
        self.send(id=0, method=method, params=params)
        while header := self.server.stdout.readline():
            self.server.stdout.readline()
            message = json.loads(self.server.stdout.read(int(header.split(b":")[1])))
            if "result" in message:
                return message["result"]
            if "error" in message or message.get("method") == "window/showMessage":
                raise UpkeepError(f"the type checker failed: {message}")
        raise UpkeepError("the type checker stopped")

    def close(self) -> None:
        self.server.kill()
        self.server.communicate()

    def document(self, file: str) -> dict[str, str]:
        return {"uri": (self.folder / "plugin" / file).as_uri()}

    def diagnostics(self) -> dict[str, list[Diagnostic]]:
        """Everything that ty objects to, by file."""
        for file, text in self.texts.items():
            opened = {**self.document(file), "languageId": "python", "version": 0, "text": text}
            self.send(method="textDocument/didOpen", params={"textDocument": opened})
        found: dict[str, list[Diagnostic]] = {file: [] for file in self.texts}
        for file in found:
            answer = self.ask("textDocument/diagnostic", textDocument=self.document(file))
            for item in answer["items"]:
                start, end = (item["range"][edge] for edge in ("start", "end"))
                edges = (start["line"] + 1, start["character"]), (end["line"] + 1, end["character"])
                if "code" in item:  # the rest are hints, such as an unused variable
                    found[file].append(Diagnostic(item["code"], *edges, item["message"]))
        return found

    def definitions(self, file: str, name: ast.expr) -> list[tuple[str, int, str]]:
        """Where vLLM defines the last part of a dotted name: each file, line and word."""
        at = {"line": (name.end_lineno or 1) - 1, "character": (name.end_col_offset or 1) - 1}
        found = []
        places = self.ask("textDocument/definition", textDocument=self.document(file), position=at)
        for place in places or ():
            path = Path(unquote(urlparse(place["uri"]).path)).resolve()
            if path.is_relative_to(self.package):
                start, end = place["range"]["start"], place["range"]["end"]
                text = (path.read_bytes().splitlines() or [b""])[start["line"]]
                word = text[start["character"] : end["character"]].decode().rpartition(".")[2]
                home = path.relative_to(self.package.parent).as_posix()
                found.append((home, start["line"] + 1, word))
        return found
