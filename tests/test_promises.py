"""A program written against a release keeps working."""

import pytest

from tests.fixtures import make_promises
from tests.support import ROOT, python, reference

RELEASES = {name: reference(f"promises/{name}.json") for name in ["0e72888", "d60e39d", "1992476"]}
# The changelog gives the upgrade step for each.
CHANGED = (
    "Options.lanes",
    "BlockSpec.normalize",
    "as_network",
    "nn.Embedding.__call__",
    "Learner.contrast",
)
GONE_ARGUMENTS = {"contrast"}  # It took a class that was never public.
releases = pytest.mark.parametrize("release", sorted(RELEASES))


def breaks(old, new):
    """Why a call that suits the signature `old` might not suit `new`."""
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    kinds = {kind for _, kind, _ in new}
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            yield from [f"{kind} is gone"] * (kind not in kinds)
        elif name not in now:
            yield from [f"{name} is gone"] * (name not in GONE_ARGUMENTS)
        elif now[name][2] == "unpacked":  # A key of `**keywords`, whose default is not shown.
            yield from [f"{name} has moved"] * (kind != "KEYWORD_ONLY")
        elif kind != "KEYWORD_ONLY" and now[name][:2] != (place, kind):
            yield f"{name} has moved"
        elif default not in ("required", "unpacked", now[name][2]):
            yield f"{name} has another default"
    for name, kind, default in new:
        if (
            default == "required"
            and not kind.startswith("VAR_")
            and name not in {x[0] for x in old}
        ):
            yield f"{name} is newly required"


@pytest.mark.parametrize(
    ("changed", "fault"),
    [
        (lambda b=1: 0, "a is gone"),
        (lambda a, *, b=1: 0, "b has moved"),
        (lambda a, b=2: 0, "b has another default"),
        (lambda a, b=1, *, c: 0, "c is newly required"),
    ],
)
def test_a_break_is_noticed(changed, fault):
    assert fault in breaks(*map(make_promises.signature, (lambda a, b=1: 0, changed)))


@releases
def test_public_names_and_signatures_remain(release):
    promised, now = RELEASES[release]["python"], make_promises.python_names()
    promised = {name: old for name, old in promised.items() if not name.endswith(CHANGED)}
    assert sorted(promised.keys() - now.keys()) == []
    faults = {name: list(breaks(old, now[name])) for name, old in promised.items() if old}
    assert {name: found for name, found in faults.items() if found} == {}


@releases
def test_commands_flags_and_their_choices_remain(release):
    def listed(commands):
        return {
            (command, flag, choice)
            for command, flags in commands.items()
            for flag, choices in flags.items()
            for choice in (None, *choices)
            if flag.startswith("-")  # An argument's name is never typed.
        }

    assert listed(RELEASES[release]["commands"]) - listed(make_promises.commands()) == set()


@pytest.mark.parametrize("name", CHANGED)
def test_the_changelog_names_each_break(name):
    assert name.removesuffix(".__call__") in (ROOT / "CHANGELOG.md").read_text()


def test_a_broken_flax_names_the_versions_to_install(tmp_path):
    (tmp_path / "flax.py").write_text("raise ImportError('cannot import name mutable_array')")
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import jaxbart.nn"
    pinned = (ROOT / "requirements.txt").read_text().split()
    pair = [next(x for x in pinned if x.startswith(name)) for name in ("jax==", "flax==")]
    assert python("-c", script).stderr.endswith(f"pip install {' '.join(pair)}\n")
