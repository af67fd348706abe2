"""A prompt that begins as a recent one did is read only from where they part."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxbart
from jaxbart.engine import programs
from jaxbart.engine.prompts import PromptCache
from jaxbart.errors import JaxbartError

CONFIG = jaxbart.Config(
    vocab_size=64,
    d_model=64,
    encoder_layers=0,
    decoder_layers=2,
    decoder_attention_heads=4,
    decoder_key_value_heads=2,
    decoder_ffn_dim=64,
    decoder_windows=(40, 0),
    position_embedding_type="rotary",
)
TEXT = np.random.default_rng(0).integers(64, size=(3, 512)).tolist()
SETTINGS = {"max_new_tokens": 4, "num_beams": 2}
# One of the texts, whose beginning of some length is that of the first.
PROMPTS = st.builds(
    lambda text, shared, length: (TEXT[0][:shared] + TEXT[text][shared:])[:length],
    st.integers(0, 2),
    st.integers(0, 512),
    st.integers(257, 512),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    jaxbart.from_config(CONFIG).save(path := tmp_path_factory.mktemp("prompts") / "model")
    return path


@pytest.fixture
def known(monkeypatch):
    """How many tokens of each prompt were not read."""
    counts, start = [], programs.start

    def noting(*arguments, **static):
        counts.extend(arguments[-1].tolist())
        return start(*arguments, **static)

    monkeypatch.setattr(programs, "start", noting)
    return counts


@pytest.mark.parametrize("precision", ["float32", "int8"])
@settings(max_examples=8)
@given(st.lists(PROMPTS, min_size=2, max_size=5))
def test_no_bit_of_a_result_depends_on_earlier_prompts(folder, precision, prompts):
    keeping, forgetting = (
        jaxbart.load(folder, precision=precision, prompt_cache_mb=limit) for limit in (1, 0)
    )
    for prompt in prompts:
        assert keeping.generate([prompt], **SETTINGS) == forgetting.generate([prompt], **SETTINGS)


def test_a_batch_of_known_and_new_prompts_is_scored_as_one_pass_scores_it(folder, known):
    model = jaxbart.load(folder)
    model.generate([TEXT[0][:300]], **SETTINGS)
    prompts = [TEXT[0][:500], TEXT[1][:400], TEXT[0][:200], TEXT[0][:1]]
    results = model.generate(prompts, **SETTINGS)
    assert known == [0, 299, 0, 199, 0]
    scored = model.score([(x, y.tokens) for x, y in zip(prompts, results, strict=True)])
    for result, expected in zip(results, scored, strict=True):
        np.testing.assert_allclose(result.log_probs, expected.log_probs, atol=1e-4)


def test_a_changed_model_drops_what_was_kept(folder, known):
    model, prompt = jaxbart.load(folder), TEXT[0][:300]
    before = [model.generate([prompt], **SETTINGS) for _ in range(2)]
    model.module.decoder.layers[0].feed_forward.expand.weight[...] *= 3
    after = [model.generate([prompt], **SETTINGS) for _ in range(2)]
    assert known == [0, 299, 0, 299]
    assert before[0] == before[1] != after[0] == after[1]


def test_a_limit_of_0_keeps_nothing_even_in_a_copy(folder, known):
    model = pickle.loads(pickle.dumps(jaxbart.load(folder, prompt_cache_mb=0)))
    for _ in range(2):
        model.generate([TEXT[0][:300]], **SETTINGS)
    assert known == [0, 0]
    with pytest.raises(JaxbartError, match="prompt_cache_mb must be"):
        jaxbart.load(folder, prompt_cache_mb=-1)


def entries_of(ids):
    """2,000 bytes for each token."""
    return {"keys": np.int32(ids)[None, :, None].repeat(500, -1)}


@given(st.lists(PROMPTS, min_size=1, max_size=9), st.integers(1, 3))
def test_the_latest_prompt_is_kept_as_far_as_the_limit_allows(prompts, megabytes):
    cache = PromptCache(megabytes)
    for ids in prompts:
        cache.keep(ids, entries_of(ids))
        count, entries = cache.find([*ids, 7])
        assert count >= min(len(ids), 500 * megabytes)
        assert entries["keys"][0, :count, 0].tolist() == [*ids, 7][:count]
        assert sum(x.entries["keys"].nbytes for x in cache._prompts) <= megabytes * 10**6


def test_a_conversation_replaces_its_earlier_turn_and_the_idlest_one_goes_first():
    cache = PromptCache(1)
    for ids in (TEXT[0][:130], TEXT[1][:130], TEXT[0][:200], TEXT[2][:130]):
        cache.keep(ids, entries_of(ids))
    assert [cache.find(ids)[0] for ids in TEXT] == [200, 130, 130]
    cache.keep(ids := TEXT[0][::-1][:130], entries_of(ids))
    assert [cache.find(ids)[0] for ids in TEXT] == [0, 130, 130]
