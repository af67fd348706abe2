"""The API pages are made from docstrings, so those must be complete and their examples true."""

import doctest
import functools
import importlib
import inspect
import re

import pytest

import jaxbart
from jaxbart import decoding, functional, nn, training
from tests.support import ROOT

PREAMBLE = re.search(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)[1]
INTERNAL_ARGUMENTS = {"self", "cls", "context", "observer"}
FOR_USERS = {"attend", "memory", "apply_positions"}
load_once = functools.lru_cache(maxsize=4)(jaxbart.load)


def exported(package):
    return {name: getattr(package, name) for name in package.__all__}


def public_objects():
    """Each with its package. `Model`'s methods count like functions."""
    for package in (jaxbart, functional, nn, decoding, training, training.noise):
        for name, member in exported(package).items():
            if not inspect.ismodule(member) and name == member.__name__:
                yield f"{package.__name__}.{name}", (member, package)
    for name, member in vars(jaxbart.Model).items():
        if not name.startswith("_"):
            yield f"jaxbart.Model.{name}", (getattr(member, "fget", member), jaxbart)


PUBLIC = dict(public_objects())


def methods(cls):
    has_public_ones = inspect.isclass(cls) and cls not in (decoding.Options, training.Recipe)
    own = vars(cls).items() if has_public_ones else ()
    if cls is training.Objective:  # The others are for the built-in objectives.
        own = [(name, x) for name, x in own if name in ("examples_of", "loss", "count")]
    found = [getattr(x, "fget", getattr(x, "__func__", x)) for name, x in own if name[0] != "_"]
    # A module runs its layer's methods through wrappers, and only some of those are public.
    functions = filter(inspect.isfunction, found)
    return [x for x in functions if ".layers." not in x.__module__ or x.__name__ in FOR_USERS]


def arguments(member):
    """A dataclass's fields are left to its `Attributes` and to the manual's tables."""
    function = vars(member).get("__init__") if inspect.isclass(member) else member
    if function is None or hasattr(member, "__dataclass_fields__") or member is jaxbart.Model:
        return set()
    return inspect.signature(function).parameters.keys() - INTERNAL_ARGUMENTS


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_its_arguments_and_an_example_with_output(name):
    member, _ = PUBLIC[name]
    assert any(x.want for x in doctest.DocTestParser().get_examples(member.__doc__ or ""))
    for each in [member, *methods(member)]:
        assert each.__doc__, each
        described = set(re.findall(r"^    \**(\w+):", inspect.getdoc(each), re.MULTILINE))
        assert arguments(each) - described == set(), each


def examples():
    """A public name's example sees only what docs/api.md says; a private one sees its module."""
    homes = {f"{x.__module__}.{x.__qualname__}": package for x, package in PUBLIC.values()}
    for path in sorted(ROOT.glob("jaxbart/**/*.py")):
        if ">>>" in path.read_text():
            parts = path.relative_to(ROOT).with_suffix("").parts
            module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
            for test in doctest.DocTestFinder().find(module):
                package = homes.get(test.name) or homes.get(test.name.rpartition(".")[0])
                test.globs = exported(package) if package else test.globs
                marks = [pytest.mark.checkpoint] * bool(re.search(r'load\("\S+/', test.docstring))
                yield from [pytest.param(test, id=test.name, marks=marks)] * bool(test.examples)


@pytest.mark.parametrize("test", list(examples()))
def test_an_example_gives_the_output_that_it_shows(test, monkeypatch, tmp_path):
    monkeypatch.setattr(jaxbart, "load", load_once)
    monkeypatch.chdir(tmp_path)
    exec(PREAMBLE, test.globs)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(test, out=report.append).failed, "".join(report)
