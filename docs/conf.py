"""Sphinx builds the site from the repository's root, so that links work there as in a clone."""

import re
from pathlib import Path

from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml

import rfkernels

project, release = "rfkernels", rfkernels.__version__
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**", "benchmarks/paper/results/*.md"]
exclude_patterns = [".*", "build", "docs/site"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "numpydoc"]
smartquotes = False  # Apostrophes are often primes.

myst_enable_extensions = ["dollarmath"]
myst_fence_as_directive = ["math"]
myst_heading_anchors = 3

templates_path = [str(Path(__file__).parent / "site" / "templates")]
default_role = "py:obj"
autodoc_typehints = "none"  # The docstrings give shapes, which say more.
autodoc_preserve_defaults = True
numpydoc_show_class_members = numpydoc_class_members_toctree = False

html_theme = "furo"
html_title = f"{project} {release}"
html_static_path, html_css_files = ["site/static"], ["style.css"]
html_extra_path = ["site/index.html"]
html_math_renderer = "mathml"
html_show_search_summary = False  # Excerpts cannot be fetched from files opened without a server.
html_copy_source = html_show_copyright = False

KERNEL_PROTOCOL = {"parameters", "traits", "prepare", "shared_term"}  # See architecture.md.


def add_navigation(app, page, source):
    """The README's table of pages is the sidebar too."""
    if page == root_doc:
        table = source[0].partition("## Documentation")[2].partition("\n## ")[0]
        entries = re.findall(r"^\| \[(.+?)\]\((.+?)\.md\)", table, re.MULTILINE)
        lines = "".join(f"{title} <{path}>\n" for title, path in entries)
        source[0] += f"\n```{{toctree}}\n:hidden:\n{lines}```\n"
    elif Path(page).parts[0] == "benchmarks":
        source[0] = f"---\norphan: true\n---\n{source[0]}"


def skip_members(app, what, name, member, skip, options):
    """Leave out what scikit-learn's manual covers, and what only kernel authors need."""
    if name in KERNEL_PROTOCOL:
        return True
    home = getattr(getattr(member, "fget", member), "__module__", None) or ""
    return None if home.startswith("rfkernels") else True


def hide_private_constructor(app, what, name, member, options, signature, returns):
    return ("", None) if member is rfkernels.targets.Target else None


def typeset(translator, node):
    """Browsers draw MathML themselves, so the site needs no network, and bad TeX fails here."""
    is_block = isinstance(node, nodes.math_block)
    formula = tex2mathml(node.astext(), as_block=is_block).replace("'", "′")
    translator.body.append(f'<div class="formula">{formula}</div>' if is_block else formula)
    raise nodes.SkipNode


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("autodoc-skip-member", skip_members)
    app.connect("autodoc-process-signature", hide_private_constructor, priority=0)
    app.add_html_math_renderer("mathml", (typeset, None), (typeset, None))
