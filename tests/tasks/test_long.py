"""Documents longer than the window are read in parts."""

import warnings

import pytest

from jaxbart import JaxbartError
from jaxbart.tasks.generation import Generation
from tests.support import ROOT, family

ARTICLE = (ROOT / "examples" / "article.txt").read_text().strip()
pytestmark = pytest.mark.filterwarnings("ignore:.*the maximum length holds for each")


def test_summarize_reads_all_of_a_long_text_and_joins_the_parts(tiny):
    parts = Generation(tiny._runtime, long="chunk").prepare(ARTICLE, "article")
    assert "".join(map(tiny._runtime.tokenizer.decode, parts)).split() == ARTICLE.split()
    short, long, last = tiny.summarize(["Tide", ARTICLE, "The mill."], max_length=5)
    assert list(long.parts) == tiny.generate(parts, max_length=5)
    assert long.text.split() == " ".join(part.text for part in long.parts).split()
    assert [short, last] == tiny.generate(["Tide", "The mill.", *parts], max_length=5)[:2]
    streamed = "".join(tiny.stream(ARTICLE, long="chunk", max_length=5))
    assert streamed.split() == long.text.split()


def test_summaries_that_overflow_the_window_are_summarised_in_turn(tiny):
    [summary] = tiny.summarize(ARTICLE * 6, max_length=8, min_length=8)
    [joined] = tiny.generate(ARTICLE * 6, max_length=8, min_length=8, long="chunk")
    assert summary.parts == joined.parts
    assert len(summary.tokens) < 160 < len(joined.tokens)


def test_outputs_as_long_as_their_sources_still_end(tiny):
    [result] = tiny.summarize(ARTICLE[:600], max_length=160, min_length=160)
    assert len(result.tokens) == 159 * len(result.parts)


def test_every_part_begins_with_the_tasks_prefix_and_generate_adds_none():
    model = family("t5")
    parts = Generation(model._runtime, long="chunk", task="summarization").prepare(
        ARTICLE, "article"
    )
    opening = model.tokenize("in short:")[:-1]
    assert len(parts) > 1
    assert all(part[: len(opening)] == opening and part[-1] == 1 for part in parts)
    assert model.summarize("Tide") == model.generate("in short: Tide", max_length=9)
    with pytest.raises(JaxbartError, match="--long"):
        model.generate(ARTICLE)


@pytest.mark.parametrize("limit", [5, 30])
def test_merging_gives_one_summary_within_the_length(tiny, limit):
    lengths = {"max_length": limit, "min_length": limit}
    with warnings.catch_warnings(action="error"):
        [summary] = tiny.summarize(ARTICLE * 2, merge="summary", **lengths)
    assert len(summary.tokens) == limit - 1
    assert len(summary.parts) == len(tiny.summarize(ARTICLE * 2, max_length=5)[0].parts)


def test_the_last_round_summarises_the_parts_summaries(tiny):
    [summary] = tiny.summarize(ARTICLE[:500], merge="summary", max_length=5)
    [again] = tiny.generate(" ".join(part.text.strip() for part in summary.parts), max_length=5)
    assert (len(summary.parts) > 1, summary.tokens) == (True, again.tokens)


def test_joining_says_when_it_passes_the_length_that_was_asked_for(tiny):
    with pytest.warns(UserWarning, match=r"texts\[0\].*--merge summary"):
        tiny.summarize(ARTICLE, max_length=5)


def test_a_minimum_length_over_the_inputs_is_pointed_out(tiny):
    with pytest.warns(
        UserWarning, match=r"texts\[1\] has \d tokens.*at least 7.*--min-length"
    ) as seen:
        tiny.summarize([ARTICLE[:100], "The"], max_length=8, min_length=8)
    assert len(seen) == 1


@pytest.mark.parametrize("settings", [{"merge": "both"}, {"merge": "summary", "long": "truncate"}])
def test_a_merge_that_cannot_apply_is_refused(tiny, settings):
    with pytest.raises(JaxbartError, match="merge"):
        tiny.summarize("Tide", **settings)
