import json
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxbart
from jaxbart import JaxbartError
from tests.support import TINY, all_tokens, python, reference

GENERATION = reference("generation.json")
TEXTS, SOURCES = GENERATION["texts"], GENERATION["sources"]


def tokens(results):
    return [result.tokens for result in results]


def prefer_copying(scores, history):
    follows_last = jnp.roll(history.source, 1) == history.last(1)
    return scores.at[jnp.where(follows_last, history.source, 1)].add(4)


@pytest.mark.parametrize("case", GENERATION["cases"], ids=lambda case: str(case["options"]))
def test_tokens_equal_those_of_transformers(tiny, case):
    results = tiny.generate(TEXTS, batch_size=4, **case["options"])
    assert [all_tokens(result) for result in results] == case["tokens"]


@pytest.mark.parametrize(
    "options",
    [
        {"logits_processor": [prefer_copying]},
        {"logits_processor": [prefer_copying], "num_beams": 2, "decoder_prefix": [0, 9]},
        {"do_sample": True, "seed": 3, "num_return_sequences": 2},
    ],
)
def test_a_result_depends_on_neither_its_batch_nor_drafts(tiny, options):
    alone = tiny.generate(TEXTS, batch_size=1, drafts=False, **options)
    for batch_size in (1, 3):
        results = tiny.generate(TEXTS, batch_size=batch_size, drafts=True, **options)
        assert list(map(all_tokens, results)) == list(map(all_tokens, alone))
        assert_allclose([x.score for x in results], [x.score for x in alone], atol=1e-3)


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_in_narrow_precisions_other_inputs_never_change_a_result(precision):
    model = jaxbart.load(TINY, precision=precision)
    first = model.generate(TEXTS[:4], num_beams=3)[2]
    assert model.generate([TEXTS[2], "a", "b c", "zzz zzz"], num_beams=3)[0] == first


def test_log_probs_are_those_of_the_full_pass(tiny):
    [result] = tiny.generate(TEXTS[1], num_beams=3, min_length=10)
    logits = tiny.module(np.array(SOURCES[1]), np.array([2, *result.tokens[:-1]]))
    expected = jax.nn.log_softmax(logits)[np.arange(len(result.tokens)), np.array(result.tokens)]
    assert_allclose(result.log_probs, expected, atol=1e-4)
    assert_allclose(result.score, expected.sum(), atol=1e-3)


def test_finish_reasons(tiny):
    [cut] = tiny.generate(TEXTS[0], min_length=5, max_length=5)
    assert (cut.finish_reason, len(cut.tokens), cut.tokens[-1]) == ("length", 4, 2)
    assert min(tiny.generate(TEXTS), key=lambda x: len(x.tokens)).finish_reason == "eos"


def test_a_text_prefix_follows_the_forced_first_token(tiny):
    as_ids = tiny.generate(TEXTS[0], decoder_prefix=tiny.tokenize("The")[:-1])
    assert tiny.generate(TEXTS[0], decoder_prefix="The") == as_ids


def test_a_seed_repeats_samples_and_repeated_texts_differ(tiny):
    def sample(seed):
        return tokens(tiny.generate(["Tide"] * 2, do_sample=True, min_length=20, seed=seed))

    assert sample(0) == sample(0) != sample(1)
    assert sample(0)[0] != sample(0)[1]
    assert sample(None) != sample(None)


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "seed": 5}])
def test_a_stream_adds_up_to_the_result(tiny, options):
    pieces = list(tiny.stream(TEXTS[2], min_length=20, **options))
    assert len(pieces) > 3
    assert "".join(pieces) == tiny.generate(TEXTS[2], min_length=20, **options)[0].text


def test_a_stream_never_splits_a_character(tiny):
    spelling = jnp.array(tiny.tokenize("東京 🙂"))

    def spell(scores, history):
        return scores.at[spelling[history.length - 1]].add(1000)

    assert list(tiny.stream("Tide", logits_processor=[spell])) == ["東", "京", " ", "🙂"]


def test_results_come_before_the_input_has_been_read(tiny):
    texts = iter(TEXTS * 100)
    assert next(tiny.iter_generate(texts, batch_size=4)) == tiny.generate(TEXTS, batch_size=4)[0]
    assert len(list(texts)) > 550


def test_few_programs_serve_many_lengths_and_settings(tiny, compilations):
    random = np.random.default_rng(0)
    for length in random.integers(1, 161, 50):
        tiny.generate(
            [random.integers(4, 300, length)],
            do_sample=True,
            temperature=random.uniform(0.5, 2),
            top_k=random.integers(1, 50),
            top_p=random.uniform(0.5, 0.9),
            repetition_penalty=random.uniform(1.1, 2),
            min_length=random.integers(0, 5),
            max_length=random.integers(5, 32),
            no_repeat_ngram_size=9,  # So that no other test has compiled its program.
        )
    assert 1 <= compilations.count("jit(advance)") <= 2
    assert len(compilations) <= 18


def test_four_devices_give_the_tokens_of_one(tiny):
    script = (
        "import jaxbart, json, sys, tests.compiling\n"
        "from jaxbart.engine.batch import SlotBatch\n"
        "used, admit = set(), SlotBatch.add\n"
        "SlotBatch.add = lambda b, job: (admit(b, job), used.add(b._state.ancestry.device))\n"
        "model, texts = jaxbart.load(sys.argv[1]), json.load(sys.stdin)\n"
        "runs = [model.generate(texts, batch_size=2, **x) for x in json.loads(sys.argv[2])]\n"
        "print(json.dumps([len(used), [[x.tokens for x in run] for run in runs]]))"
    )
    texts, runs = TEXTS * 3, [{"num_beams": 3}, {"do_sample": True, "seed": 1}]
    env = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    run = python("-c", script, TINY, json.dumps(runs), input=json.dumps(texts), env=env)
    expected = [tokens(tiny.generate(texts, batch_size=4, **options)) for options in runs]
    assert json.loads(run.stdout or "null") == [4, expected], run.stderr


def test_threads_can_share_a_model(tiny):
    with ThreadPoolExecutor(4) as pool:
        results = [found[0] for found in pool.map(tiny.generate, TEXTS * 3)]
    assert tokens(results) == tokens(tiny.generate(TEXTS * 3, batch_size=4))


def test_long_input_is_refused_or_cut_with_a_warning(tiny):
    fits = [0, *range(4, 162), 2]
    too_long = [*fits[:-1], 7, 8, 9, 2]
    with pytest.raises(JaxbartError, match=r"texts\[1\] has 163 tokens.*--long truncate"):
        tiny.generate([fits, too_long])
    with pytest.warns(jaxbart.TruncationWarning, match="cut the last 3 of 163"):
        assert tiny.generate([too_long], long="truncate") == tiny.generate([fits])


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (["a", " \n"], {}, r"texts\[1\] is empty"),
        ([[]], {}, "is empty"),
        ([[0, 300]], {}, "id 300, outside"),
        ([None], {}, "must be text or a list"),
        ([[[1], [2, 3]]], {}, "must be text or a list"),
        (None, {}, "texts must be a list"),
        (["a"], {"suppress_tokens": [300]}, "suppress_tokens holds the id 300"),
        (["a"], {"max_length": 162}, "160 positions"),
        (["a"], {"batch_size": 0}, "batch_size must be"),
        (["a"], {"long": "chunks"}, "error, truncate"),
        (["a"], {"seed": -1}, "seed must be"),
        (["a"], {"task": "translation"}, "task must be"),
        (["a"], {"suppress_tokens": range(300)}, "every token was banned"),
        (["a"] * 4096, {"num_beams": 1024, "batch_size": 4096, "max_length": 160}, "needs over"),
    ],
)
def test_bad_input_gives_a_clear_error(tiny, texts, options, message):
    with pytest.raises(JaxbartError, match=message):
        tiny.generate(texts, **options)


def test_streaming_refuses_beams_and_no_texts_give_no_results(tiny):
    with pytest.raises(JaxbartError, match="leave out num_beams"):
        tiny.stream("Tide", num_beams=2)
    assert tiny.generate([]) == []
