from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxbart
from jaxbart import nn
from jaxbart.engine import packing
from jaxbart.engine.admission import packed_sources
from jaxbart.engine.requests import Request
from jaxbart.engine.shapes import Shape, divide
from tests.support import TINY, family, widened


def random_ids(count, longest):
    random = np.random.default_rng(0)
    return [random.integers(4, 90, random.integers(1, longest)).tolist() for _ in range(count)]


@given(st.lists(st.integers(1, 64), min_size=1, max_size=40))
def test_every_example_can_be_read_back_from_its_place(tiny, lengths):
    [replica] = tiny._runtime.replicas()
    examples = [
        {"source": [i + 1] * n, "target": [i + 2] * -(-n // 2)} for i, n in enumerate(lengths)
    ]
    rows = packing.assign_rows(replica, examples)
    batch, places = packing.pack(
        examples, rows, len(rows) + 1, packing.padded_lengths(replica, examples, rows)
    )
    assert sorted(place.index_of_example for place in places) == list(range(len(lengths)))
    assert len(rows) <= 2 * sum(lengths) // 64 + 1
    for index, row, tokens in places:
        assert batch.target.ids[row, tokens].tolist() == examples[index]["target"]
        own = batch.source.examples[row] == batch.target.examples[row, tokens.start]
        assert batch.source.ids[row, own].tolist() == examples[index]["source"]
        assert batch.source.positions[row, own].tolist() == list(range(lengths[index]))


# A narrow model's int8 layers are left to XLA, whose last bit may depend on the number of rows.
@pytest.mark.parametrize(
    ("precision", "is_wide"), [("float32", False), ("float32", True), ("int8", True)]
)
def test_sharing_a_row_changes_no_bit_of_an_embedding(precision, is_wide, tmp_path):
    folder = tmp_path / "wide" if is_wide else TINY
    if is_wide:
        widened("bart", folder, head_width=32)
    model, texts = jaxbart.load(folder, precision=precision), random_ids(12, 20)
    assert np.array_equal(model.embed(texts), np.concatenate([model.embed([x]) for x in texts]))


@pytest.mark.parametrize("name", ["t5", "gpt2"])
def test_inputs_that_are_admitted_together_decode_as_they_do_alone(name):
    model, sources = family(name), random_ids(45, 20)
    settings = {"max_new_tokens": 6, "drafts": False}
    together = model.generate(sources, batch_size=16, **settings)
    alone = model.generate(sources, batch_size=1, **settings)
    assert [x.tokens for x in together] == [x.tokens for x in alone]
    np.testing.assert_allclose([x.score for x in together], [x.score for x in alone], atol=1e-5)


@given(st.lists(st.integers(1, 128), min_size=1, max_size=64))
def test_sources_share_no_row_that_is_longer_than_a_shared_one(tiny, lengths):
    [replica], sources = tiny._runtime.replicas(), [[5] * length for length in lengths]
    batches = list(
        packed_sources(replica, [{"source": x} for x in sources], Shape(64, 0, 128, 1, 8))
    )
    assert sum(len(places) for _, places in batches) == len(sources)
    for tokens, places in batches:
        assert tokens.ids.shape[1] <= 64 or len({x.row for x in places}) == len(places)


def test_short_sources_beside_long_ones_decode_as_they_do_alone(tiny):
    sources = [list(range(4, 80))] * 37 + random_ids(2, 20)
    together, alone = (tiny.generate(x, max_length=8) for x in (sources, sources[-2:]))
    assert [x.log_probs for x in together[-2:]] == [
        pytest.approx(x.log_probs, abs=1e-5) for x in alone
    ]


def test_a_replaced_layer_never_sees_two_examples_in_a_row():
    class Mixing(nn.FeedForward):
        def __call__(self, x):
            return x + x[..., :1, :]

    model, texts = jaxbart.load(TINY), random_ids(3, 10)
    model.module.encoder.layers[0].feed_forward.__class__ = Mixing
    alone = np.concatenate([model.embed([x]) for x in texts])
    np.testing.assert_allclose(model.embed(texts), alone, atol=1e-5)


@pytest.mark.parametrize("name", ["t5", "llama"])
@pytest.mark.parametrize(("length", "served"), [(9, {}), (300, {}), (9, {"fixed_shape": True})])
def test_memory_follows_the_request_and_not_the_window(name, length, served):
    model = family(name)

    def shape(window):
        [replica] = model._runtime.replicas()
        wide = jax.tree.map(lambda x: x, replica.model)
        wide._config = replace(model.config, max_position_embeddings=window)
        request = Request([5] * length, model.options(max_new_tokens=9), longest_input=99, **served)
        return divide(replace(replica, model=wide), [request], 4, ())

    assert shape(131_072) == shape(2048)
