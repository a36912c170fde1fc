"""MkDocs hooks that make a site of pages that are written to be read in the repository."""

import importlib
import inspect
import re
from pathlib import Path

from mkdocs.structure.files import File

from nuvec.api import shortcuts

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
LINK = re.compile(r"\[([^]]*)\]\((?!http|#)([^)#]+)(#[^)]*)?\)")


def on_config(config):
    """Pages come in the order of the README's table, and then any that it leaves out."""
    table = (ROOT / "README.md").read_text().partition("## Documentation")[2]
    listed = [Path(path).name for _, path, _ in LINK.findall(table) if path.startswith("docs/")]
    others = sorted(page.name for page in DOCS.glob("*.md"))
    config.nav = ["index.md", *dict.fromkeys(listed + others)]


def on_files(files, config):
    files.append(File.generated(config, "index.md", abs_src_path=str(ROOT / "README.md")))


def on_page_markdown(markdown, page, **_):
    folder = Path(page.file.abs_src_path).parent
    markdown = LINK.sub(lambda link: _relinked(link, folder), markdown)
    return re.sub(r"<!-- reference: (\S+) -->", lambda found: _reference(found[1]), markdown)


def _relinked(link, folder):
    text, path, anchor = link.groups("")
    target = (folder / path).resolve()
    if target == ROOT / "README.md":
        return f"[{text}](index.md{anchor})"
    if target.is_relative_to(DOCS):
        return f"[{text}]({target.relative_to(DOCS)}{anchor})"
    # The site has no source files. A link to nothing stays, and fails the build.
    return text if target.exists() else link[0]


def _reference(name):
    """An mkdocstrings block for each name that the module exports."""
    module = importlib.import_module(name)
    values = {each: getattr(module, each) for each in module.__all__ if not each.startswith("_")}
    shown = [
        each
        for each, value in values.items()
        if not inspect.ismodule(value) and not (name == "nuvec" and each in shortcuts.__all__)
    ]
    return "\n\n".join(f"::: {name}.{each}" for each in shown)
