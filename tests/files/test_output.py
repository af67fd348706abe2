"""Output files that are resumed, after a kill at any point or after their inputs were mended."""

from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxbart import JaxbartError
from jaxbart.files.inputs import Inputs
from jaxbart.files.model_files import file_digests
from jaxbart.files.output import OutputFile, OutputRow
from jaxbart.files.records import Record


class Killed(BaseException):
    pass


def run(path, texts, limit=None):
    """Upper-case the texts, of which those with ! fail, and return those that were worked on."""
    worked_on = []
    with ExitStack() as stack, suppress(Killed):
        inputs = Inputs((Record([text], "here") for text in texts), stack)
        output = OutputFile(path, inputs, {}, stack)
        output.use_model({}, is_complete=True)

        def results(records):
            for record in records:
                if len(worked_on) == limit:
                    raise Killed
                worked_on.append(record.text)
                yield OutputRow(record.text.upper(), "!" in record.text, inputs.key(record))

        output.write(results(list(output.missing())))
    return worked_on


# Each row before and after the user's mending: good, still bad, mended, split or removed.
FATES = [("a", ["a"]), ("b", ["b"]), ("!", ["!"]), ("!", ["c"]), ("!", ["c", "d"]), ("!", [])]
LIMITS = st.none() | st.integers(0, 6)


@settings(max_examples=60)
@given(st.lists(st.sampled_from(FATES), max_size=8), LIMITS, LIMITS)
def test_any_mending_and_any_kill_end_as_one_clean_run(tmp_path_factory, fates, first, second):
    path = tmp_path_factory.mktemp("job") / "out"
    before = ["a", *(old for old, _ in fates)]
    after = ["a", *(text for _, new in fates for text in new)]
    worked_on = run(path, before, first) + run(path, after, second) + run(path, after)
    assert path.read_text().split() == [text.upper() for text in after]
    assert worked_on.count("b") == after.count("b")
    assert run(path, after) == []


@pytest.mark.parametrize("changed", ["a!", "x!b", "a!x", "xa!b", "b!a"])
def test_a_finished_row_that_changed_is_refused(tmp_path, changed):
    run(tmp_path / "out", "a!b")
    with pytest.raises(JaxbartError, match="other inputs"):
        run(tmp_path / "out", changed)
    assert (tmp_path / "out").read_text() == "A\n!\nB\n"


@pytest.mark.parametrize("renamed", ["out", ".out.job"])
def test_a_kill_between_the_two_renames_loses_nothing(tmp_path, monkeypatch, renamed):
    run(tmp_path / "out", "a!b")
    replace = Path.replace

    def dying(source, target):
        if target.name == renamed:
            raise Killed
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", dying)
        run(tmp_path / "out", "acb")
    assert run(tmp_path / "out", "acb") == (["c"] if renamed == "out" else [])
    assert (tmp_path / "out").read_text() == "A\nC\nB\n"
    assert sorted(x.name for x in tmp_path.iterdir()) == [".out.job", "out"]


def test_a_model_is_known_by_its_own_files_and_its_bases(tmp_path):
    (tmp_path / "base" / "2_Dense").mkdir(parents=True)
    for name in ("pytorch_model.bin", "2_Dense/config.json", "training_args.bin", "out.txt"):
        (tmp_path / "base" / name).write_text(name)
    (tmp_path / "adapter_config.json").write_text(
        f'{{"base_model_name_or_path": "{tmp_path / "base"}"}}'
    )
    assert sorted(file_digests(tmp_path)) == [
        "adapter_config.json",
        "base 2_Dense/config.json",
        "base pytorch_model.bin",
    ]
