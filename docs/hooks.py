"""MkDocs hooks that add the API pages, and the files outside `docs/` that the manual links to."""

import importlib
import inspect
import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parent.parent
PACKAGES = ("jaxbart", *(f"jaxbart.{x}" for x in ("nn", "functional", "decoding", "training")))
# The site's name for each page that lies elsewhere in the repository.
MOVED = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "experiments/README.md": "experiments.md",
}
# What the tasks return, under `jaxbart.tasks`. They have a page, though no package exports them.
_RESULTS = (
    "speech.transcripts.Transcript",
    "speech.transcripts.Segment",
    "answer.Answer",
    "classify.Classification",
    "fill_mask.Filling",
    "fill_mask.Candidate",
    "score.Likelihood",
    "tag.Tagging",
    "tag.Entity",
)
# A module of `jaxbart.nn` inherits its call from `jaxbart.layers`.
_MODULE_METHODS = "[__call__, attend, memory, apply_positions, encode, from_params, inspect]"
_ATTACHED = ("LICENSE", "examples/*.py", "experiments/plots/*", "experiments/*.toml")
_LINK = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    attached = [str(x.relative_to(ROOT)) for pattern in _ATTACHED for x in ROOT.glob(pattern)]
    for path in [*MOVED, *attached]:
        files.append(File.generated(config, _in_site(path), abs_src_path=str(ROOT / path)))
    for package in PACKAGES:
        name = f"reference/{package.rpartition('.')[2]}.md"
        files.append(File.generated(config, name, content=_api_page(package)))
    results = [*(f"jaxbart.tasks.{x}" for x in _RESULTS), "jaxbart.analysis.trace.Trace"]
    page = "\n\n".join(["# Results of the tasks", *map(_section, results)])
    files.append(File.generated(config, "reference/results.md", content=page))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Links are written for the repository, so that they work there too."""
    own = page.file.src_uri
    folder = posixpath.dirname(next((x for x in MOVED if MOVED[x] == own), f"docs/{own}"))

    def moved(link: re.Match[str]) -> str:
        target = _in_site(posixpath.normpath(posixpath.join(folder, link[0])))
        return posixpath.relpath(target, posixpath.dirname(own) or ".")

    return _LINK.sub(moved, markdown)


def _in_site(path: str) -> str:
    return MOVED.get(path, path.removeprefix("docs/").replace("LICENSE", "license.txt"))


def _api_page(name: str) -> str:
    """A section for each name in the package's `__all__`, made from its docstring."""
    package, paths = importlib.import_module(name), {}
    for member in sorted(package.__all__, key=str.swapcase):  # Functions before classes.
        found = getattr(package, member)
        if not inspect.ismodule(found):
            paths[f"{found.__module__}.{found.__qualname__}"] = member
        elif found.__name__ not in PACKAGES:
            paths[found.__name__] = member
    return "\n\n".join([f"# {name}", inspect.getdoc(package) or "", *map(_section, paths)])


def _section(path: str) -> str:
    options = ""
    if path.startswith(("jaxbart.nn.layers.", "jaxbart.nn.models.")):
        is_subclass = path.endswith(("Only", "EncoderDecoder"))
        methods = "[__call__, encode]" if is_subclass else _MODULE_METHODS
        options = f"members: {methods}, inherited_members: {methods}"
    elif path.endswith(".Objective"):
        options = "members: [examples_of, loss, count]"
    elif path.endswith((".Options", ".Recipe")):  # Their methods are for jaxbart's own use.
        options = "members: false"
    return f"::: {path}\n    options: {{{options}}}"
