"""Documents longer than the window are read in parts."""

import pytest

from jaxbart import JaxbartError
from jaxbart.tasks.generation import Generation
from tests.support import ROOT, family

ARTICLE = (ROOT / "examples" / "article.txt").read_text().strip()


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
