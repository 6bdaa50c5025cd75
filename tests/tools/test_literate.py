"""The exporter, on small projects in a temporary folder."""

import ast
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tools import literate, style
from tools.cells import LiterateError, Notebook
from tools.module import Module

NOTEBOOK, MODULE = "notebooks/part/01_shapes.md", "ascend_ref/shapes.py"
CELLS = [
    '"""Shapes."""\n\nimport math',
    'class Circle:\n    """Round."""\n\n    radius = 1.0',
    "    def area(self):\n        return math.pi * self.radius**2",
    "# The one that everybody uses.\nUNIT = Circle()",
]


def chapter(cells, example="assert UNIT.area() > 3"):
    exports = (f"Why.\n\n```{{code-cell}} ipython3\n%%export {MODULE}\n{c}\n```\n\n" for c in cells)
    return f"# Shapes\n\n{''.join(exports)}```{{code-cell}} ipython3\n{example}\n```\n"


class Project:
    def __init__(self, root):
        self.root, self.notebook, self.module = root, root / NOTEBOOK, root / MODULE
        self.notebook.parent.mkdir(parents=True)
        self.notebook.write_text(chapter(CELLS))
        assert self.run("export") == ""

    def run(self, verb):
        return "\n".join(literate.run(verb, [], self.root))

    def texts(self):
        return self.notebook.read_text(), self.module.read_text()

    def git(self, *arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        subprocess.run(["git", *identity, *arguments], cwd=self.root, check=True)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_a_class_spans_cells(project):
    names = {}
    exec(project.module.read_text(), names)
    assert names["UNIT"].area() == pytest.approx(3.14159, abs=1e-5)
    assert project.run("check") == ""


PARAGRAPHS = [
    '"""Doc."""',
    "import os",
    "A = os.sep",
    "@staticmethod\ndef first():\n    b = 1",
    "    return b",
    "# About Second.\nclass Second:\n    c = 2",
    "    # About d.\n    def d(self):\n        return 3",
    "    async def e(self):\n        return 4",
    "if A:\n    F = 5",
]


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.booleans(), min_size=len(PARAGRAPHS), max_size=len(PARAGRAPHS)))
def test_the_module_is_the_same_wherever_the_cells_end(cuts):
    cells = []
    for cut, paragraph in zip(cuts, PARAGRAPHS, strict=True):
        cells.append(paragraph if cut or not cells else f"{cells.pop()}\n\n{paragraph}")
    module = Module(MODULE, Notebook.parse(NOTEBOOK, chapter(cells)))
    assert module.wanted == style.ruff(MODULE, "\n\n".join(PARAGRAPHS), "format")
    assert style.ruff(MODULE, module.text, "format") == module.text


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("radius = 1.0", "radius = 2.0"),
        ("import math", "import math\nimport os"),
        ("    def area", "    @property\n    def area"),
        ("radius = 1.0", "radius = 1.0\n    colour = None"),
        ("UNIT = Circle()", "UNIT = Circle()\nOTHER = Circle()"),
        ("# The one that everybody uses.\n", ""),
        ('"""Shapes."""', '# A notice.\n"""Shapes."""'),
    ],
)
def test_absorb_gives_what_editing_the_notebook_would(project, old, new):
    edit(project.module, old, new)
    assert "edits of its own" in project.run("check")
    assert project.run("absorb") == ""
    assert project.notebook.read_text() == chapter(CELLS).replace(old, new)
    assert project.run("export") == ""
    assert new in project.module.read_text()


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*PARAGRAPHS[1:3], "X = '''a\n\nb'''", "def g():\n    pass"])))
def test_any_rewrite_is_absorbed_whole_or_refused(paragraphs):
    body = style.ruff(MODULE, "\n\n".join(['"""Shapes."""', *paragraphs]), "format")
    module = Module(MODULE, Notebook.parse(NOTEBOOK, chapter(CELLS)))
    try:
        absorbed = module.with_body(body)
    except LiterateError as error:
        assert NOTEBOOK in str(error)
    else:
        assert ast.dump(ast.parse(absorbed.wanted)) == ast.dump(ast.parse(body))
        assert absorbed.notebook.text.count("Why.") == len(CELLS)


def test_absorbing_a_deletion_removes_the_cell_and_keeps_its_prose(project, capsys):
    edit(project.module, "\n" + CELLS[2] + "\n", "")
    assert project.run("absorb") == ""
    assert "removed a cell" in capsys.readouterr().out
    assert "def area" not in project.notebook.read_text()
    assert project.notebook.read_text().count("Why.") == len(CELLS)


def test_code_that_would_end_its_cell_is_refused(project):
    edit(project.module, '"""Shapes."""', '"""Shapes.\n\n```\nx\n```\n"""')
    before = project.texts()
    assert NOTEBOOK in project.run("absorb")
    assert project.texts() == before


def test_absorb_keeps_an_edit_to_the_notebook(project):
    edit(project.notebook, "1.0", "3.0")
    assert project.run("absorb") == ""
    assert "stale" in project.run("check")
    assert project.run("export") == ""
    assert all("3.0" in text for text in project.texts())


@pytest.mark.parametrize("verb", ["export", "absorb", "format", "check"])
def test_edits_on_both_sides_are_both_kept(project, verb):
    edit(project.notebook, "1.0", "3.0")
    edit(project.module, "math.pi", "math.tau")
    before = project.texts()
    assert "both edited" in project.run(verb)
    assert project.texts() == before


def test_an_edit_that_arrives_by_rebase_is_kept(project):
    project.git("init", "-qb", "main")
    project.git("add", ".")
    project.git("commit", "-qm", "Start")
    project.git("branch", "mine")
    edit(project.module, "UNIT = Circle()", "UNIT = Circle()  # theirs")
    project.git("commit", "-qam", "Edit the module alone")
    project.git("switch", "-q", "mine")
    edit(project.notebook, "Why.", "Because.")
    project.git("commit", "-qam", "Edit the prose")
    project.git("rebase", "-q", "main")
    assert "absorb" in project.run("export")
    assert project.run("absorb") == project.run("check") == ""
    assert "# theirs" in project.notebook.read_text()


def test_a_handwritten_module_is_not_overwritten(project):
    project.module.write_text("MINE = 1\n")
    assert project.run("export")
    assert project.module.read_text() == "MINE = 1\n"


def test_modules_without_a_notebook_fail_the_check(project):
    (project.root / "ascend_ref/__init__.py").touch()
    project.notebook.unlink()
    assert project.run("check").count("is exported by no notebook") == 2


def test_a_module_has_one_notebook(project):
    project.notebook.with_name("02_again.md").write_text(chapter(["X = 1"]))
    assert "exported by 2 notebooks" in project.run("export")


def test_a_moved_notebook_updates_the_header(project):
    project.notebook.rename(project.notebook.with_name("02_moved.md"))
    assert project.run("export") == project.run("check") == ""
    assert "02_moved.md" in project.module.read_text()


def test_bom_and_crlf_read_like_a_clean_file(project):
    for path in (project.notebook, project.module):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert project.run("check") == ""


@pytest.mark.parametrize("line", ["%%export ../outside.py", "%%export", f"\tx\n%%export {MODULE}"])
def test_a_malformed_export_names_its_line(line):
    with pytest.raises(LiterateError, match=f"{NOTEBOOK}:3: "):
        Notebook.parse(NOTEBOOK, f"# Title\n\n```{{code-cell}}\n{line}\nX = 1\n```\n")


def line_of(path, text):
    return next(n for n, line in enumerate(path.read_text().split("\n"), 1) if text in line)


def test_a_syntax_error_names_its_line(project):
    edit(project.notebook, "radius = 1.0", "radius = = 1.0")
    assert f"{NOTEBOOK}:{line_of(project.notebook, '= =')}: " in project.run("export")


@pytest.mark.parametrize("text", ["import math", "class Circle", "return math", "UNIT = "])
def test_where(project, text):
    found = literate.where(f"{project.module}:{line_of(project.module, text)}", project.root)
    assert found == f"{NOTEBOOK}:{line_of(project.notebook, text)}"


def test_format_tidies_exports_and_examples(project):
    def version(imports, radius, example):
        cells = [c.replace("import math", imports).replace(" = 1.0", radius) for c in CELLS]
        return chapter(cells, example)

    messy = "%time x=1\nimport sys, os\nprint( sys,os );"
    project.notebook.write_text(version("import os\nimport math", "=1.", messy))
    assert project.run("format") == ""
    tidy = "%time x=1\nimport os\nimport sys\n\nprint(sys, os);"
    assert project.notebook.read_text() == version("import math\nimport os", " = 1.0", tidy)
    assert project.run("check") == ""


def test_check_lints_and_format_checks_examples(project):
    edit(project.notebook, "UNIT.area() > 3", "UNIT.area() > limit")
    assert project.run("check").startswith(f"{NOTEBOOK}:{line_of(project.notebook, 'limit')}: F821")
    edit(project.notebook, " > limit", ">3")
    assert "unformatted" in project.run("check")
