"""The book. Building it runs no example, so it needs neither torch nor a model."""

import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent
sys.path.insert(0, str(ROOT))

project = "ascend_ref"
release = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8-sig"))["project"]["version"]
extensions = ["myst_nb", "sphinx_copybutton", "sphinx-mathjax-offline", "tools.api", "tools.book"]
include_patterns = ["index.md", "docs/*.md", "docs/api/*.md", "notebooks/**.md"]
exclude_patterns = ["**/.ipynb_checkpoints"]

# The vLLM release and commit, and the torch, PTA and CANN versions.
myst_substitutions = tomllib.loads((ROOT / "ascend_ref/versions.toml").read_text("utf-8-sig"))
myst_enable_extensions = ["colon_fence", "deflist", "dollarmath", "substitution"]
myst_heading_anchors = 3

nb_execution_mode = "off"
nb_custom_formats = {".md": "tools.book.read_page"}

add_module_names = False
python_use_unqualified_type_names = True
toc_object_entries = False
maximum_signature_line_length = 130  # it counts the full paths of types, which are not shown

html_theme = "furo"
html_title = project
pygments_dark_style = "github-dark"
html_show_copyright = False
html_copy_source = False
html_favicon = "docs/_static/icon.svg"
html_static_path = ["docs/_static"]
html_css_files = ["book.css"]
copybutton_exclude = ".linenos, .gp, .go"
copybutton_selector = "div:not(.output) > div.highlight pre"
