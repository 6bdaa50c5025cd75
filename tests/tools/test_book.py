"""nbval and Sphinx, run for real on a copy of the toolchain with one small chapter."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from ascend_ref.versions import PINNED
from tools import records
from tools.cells import ROOT, Notebook, read
from tools.module import Module

NAME = "notebooks/part/01_half.md"
CHAPTER = """\
---
jupytext:
  text_representation:
    extension: .md
    format_name: myst
kernelspec:
  display_name: Python 3
  language: python
  name: python3
---

# Halves

```{code-cell} ipython3
:tags: [remove-cell]

%load_ext tools.notebook
```

Prose {{ vllm_version }}, $x / 2$, [link](https://example.invalid/{{ vllm_main_commit }}/x).

| CANN |
| --- |
| {{ cann_version }} |

```bash
pip install torch-npu=={{ pta_version }}
```

```{code-cell} ipython3
%%export ascend_ref/half.py
def half(number):
    return number / 2
```

```{code-cell} ipython3
import os
import sys

print(os.getpid(), file=sys.stderr)
print(half.__module__)
half(85)
```

```{code-cell} ipython3
:tags: [raises-exception]

half("text")
```

```{code-cell} ipython3
import matplotlib.pyplot as plt

_ = plt.plot([half(number) for number in range(3)])
```
"""
NBVAL = ("pytest", "--nbval", "-p", "no:cacheprovider", NAME)
SPHINX = ("sphinx", "-W", "-q", ".", "_build/html")


def run(root, *command, blocked=()):
    """`python -m command` in `root`, where importing a module in `blocked` fails."""
    start = f"import sys, runpy; sys.modules.update(dict.fromkeys({blocked!r})); del sys.argv[0]; "
    return subprocess.run(
        [sys.executable, "-c", start + "runpy.run_module(sys.argv[0], None, '__main__')", *command],
        cwd=root,
        env={**os.environ, "PYTHONPATH": str(root)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def succeed(root, *command, **options):
    done = run(root, *command, **options)
    assert done.returncode == 0, done.stdout


def fail(root, *command):
    done = run(root, *command)
    assert done.returncode == 1, done.stdout
    return done.stdout


def place(text, offset=0):
    return f"{NAME}:{CHAPTER[: CHAPTER.index(text)].count(chr(10)) + 1 + offset}"


def rewrite(root, old, new):
    (root / NAME).write_text(CHAPTER.replace(old, new))
    succeed(root, "tools.literate", "export")


def stored(root):
    return {path.name: path.read_bytes() for path in root.glob("docs/outputs/part/01_half/*")}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    root = tmp_path_factory.mktemp("book")
    for name in ("tools", "docs/_static"):
        shutil.copytree(ROOT / name, root / name)
    for name in ("ascend_ref", "notebooks/part"):
        (root / name).mkdir(parents=True)
    for name in ("conf.py", "conftest.py", "pyproject.toml", "ascend_ref/versions.toml"):
        shutil.copy(ROOT / name, root / name)
    (root / "ascend_ref/__init__.py").touch()
    contents = "# Book\n\n```{toctree}\n:glob:\n\nnotebooks/part/*\ndocs/api/*\n```\n"
    (root / "index.md").write_text(contents)
    (root / NAME).write_text(CHAPTER, encoding="utf-8-sig", newline="\r\n")
    succeed(root, "tools.literate", "export")
    succeed(root, *NBVAL, "--record")
    return root


@pytest.fixture
def root(recorded, tmp_path):
    return shutil.copytree(recorded, tmp_path / "copy")


def test_records_pass_and_are_the_same_every_time(root):
    before = stored(root)
    assert sorted(before) == ["figure-1.png", "outputs.json"]
    rewrite(root, "Prose", "Other prose")
    succeed(root, *NBVAL)
    succeed(root, *NBVAL, "--record")
    assert stored(root) == before


def test_a_changed_output_fails_at_its_line(root):
    rewrite(root, "number / 2", "number / 2 + 1")
    report = fail(root, *NBVAL, "-x")
    assert f"In the cell at {place('import os', -1)}\n" in report
    assert "outputs differ" in report


def test_an_exception_is_traced_to_the_notebook_and_not_recorded(root):
    before = stored(root)
    rewrite(root, "number / 2", "number / 0")
    assert f"is {place('return number')}\n" in fail(root, *NBVAL, "--record", "-x")
    assert stored(root) == before


def test_an_edit_that_was_not_exported_fails(root):
    (root / NAME).write_text(CHAPTER.replace("def half(number):", "def half(number=2):"))
    assert "ascend_ref/half.py is stale" in fail(root, *NBVAL, "-x")


def test_an_example_without_a_record_fails_the_tests_and_the_book(root):
    rewrite(root, "half(85)", "half(86)")
    assert "no recorded output" in fail(root, *NBVAL, "-x")
    assert f"{place('import os', -1)}: WARNING: no recorded output" in fail(root, *SPHINX)


def test_the_book_builds_without_torch(root):
    succeed(root, *SPHINX, blocked=("torch", "vllm", "numba", "matplotlib", "ascend_ref"))
    page = (root / "_build/html/notebooks/part/01_half.html").read_text()
    assert f"Prose {PINNED.vllm_version}" in page
    assert f'href="https://example.invalid/{PINNED.vllm_main_commit}/x"' in page
    assert f"<td><p>{PINNED.cann_version}</p></td>" in page
    assert f"pip install torch-npu=={PINNED.pta_version}" in re.sub("<.*?>", "", page)
    assert all(shown in page for shown in ("42.5", "TypeError", "<img", 'class="math'))
    assert not any(hidden in page for hidden in ("%%export", "load_ext", "{{"))
    assert "docs/api/ascend_ref.html#module-ascend_ref.half" in page
    scripts = re.findall(r'<script[^>]* src="([^"?]+)', page)
    assert any("mathjax" in script for script in scripts)
    assert all((root / "_build/html/notebooks/part" / script).is_file() for script in scripts)
    (download,) = root.glob("_build/html/_downloads/*/01_half.ipynb")
    assert download.parent.name in page
    assert any(cell.get("outputs") for cell in json.loads(download.read_text())["cells"])


def test_the_reference_links_each_type_to_its_own_class(root):
    sources = {
        "ours": 'class Path:\n    """Not pathlib\'s."""\n    steps: int  # how long it is',
        "walk": "from ascend_ref.ours import Path\ndef walk(path: Path, *, fast=True) -> int: ...",
        "files": "from pathlib import Path\ndef size(path: Path) -> int: ...\ndef _hidden(): ...",
    }
    for name, source in sources.items():
        (root / f"ascend_ref/{name}.py").write_text(f"{source}\nraise SystemExit('imported')\n")
    succeed(root, *SPHINX)
    page = (root / "_build/html/docs/api/ascend_ref.html").read_text()
    signatures = dict(re.findall(r'<dt [^>]*id="ascend_ref\.([\w.]+)">(.*?)</dt>', page, re.S))
    assert set(signatures) == {
        "files.size",
        "half.half",
        "ours.Path",
        "ours.Path.steps",
        "walk.walk",
    }
    assert 'href="#ascend_ref.ours.Path"' in signatures["walk.walk"]
    assert 'href="#ascend_ref.ours.Path"' not in signatures["files.size"]
    assert "walk(path: Path, *, fast=True)" in re.sub("<.*?>", "", signatures["walk.walk"])
    assert "size(path: Path)" in re.sub("<.*?>", "", signatures["files.size"])
    assert "how long it is" in page and "notebooks/part/01_half.html" in page


def test_an_unknown_substitution_fails_the_book_wherever_it_stands(root):
    rewrite(root, "{{ ", "{{ no_")
    report = fail(root, *SPHINX)
    for name in ("vllm_version", "vllm_main_commit", "cann_version", "pta_version"):
        assert f"{place(name)}: WARNING: unknown substitution no_{name}" in report


@pytest.mark.parametrize("ending", ["\r\n", "  \n", " \r\n"])
def test_a_chapter_keeps_its_records_and_modules_however_it_is_saved(tmp_path, ending):
    name = "notebooks/upkeep/01_versions.md"
    text = read(ROOT / name)
    (tmp_path / "saved.md").write_bytes(text.replace("\n", ending).encode("utf-8-sig"))
    saved = read(tmp_path / "saved.md")
    notebook = records.load(name, saved)
    assert len(list(records.examples(notebook))) > 3 and records.unrecorded(notebook) == []
    module = Module("ascend_ref/versions.py", Notebook.parse(name, saved))
    assert module.wanted == module.body


def test_every_record_of_this_project_has_its_notebook():
    assert records.strays() == []
