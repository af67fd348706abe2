import shutil

import numpy as np
import pytest
from scipy import stats

from benchmarks import compare, throughput
from benchmarks.divergence import divergence
from benchmarks.engines import ROOT, Checkout, Engine, Reply
from benchmarks.limits import Limits
from benchmarks.quality import agreement
from jaxbart import Config
from tests.support import TINY, reference


def test_the_worker_reports_what_the_model_generates():
    generation = reference("generation.json")
    with Engine("jaxbart", str(TINY), "float32") as engine:
        reply = engine.summarize(generation["texts"], 2)
    assert [[x["tokens"]] for x in reply.outputs] == generation["cases"][0]["tokens"]
    assert 0 < reply.compile_seconds < reply.seconds


def test_figures_use_the_median_round():
    outputs = [{"tokens": [1] * 11}] * 2
    rounds = [Reply(outputs, seconds, 10**9, 0.0, "1") for seconds in (9.0, 4.0, 3.0)]
    openings = [Reply(outputs, seconds, 0, 0.0, "1") for seconds in (7.0, 2.0, 1.0)]
    measured = compare.figures(Reply(outputs, 3.0, 0, 1.0, "1"), rounds, openings)
    assert (measured["tokens/s"], measured["encoder and first step s"]) == (5.5, 1)
    assert measured["later steps, ms per token"] == 100


def test_agreement_scores_only_the_outputs_that_differ():
    same, ours, theirs = ({"tokens": list(x), "text": x} for x in ("a b", "a b c d", "a b c e"))
    expected = {"identical share": 0.5, "ROUGE-L of others": 75}
    assert agreement([same, ours], [same, theirs]) == pytest.approx(expected)


def test_throughput_compares_turn_by_turn_and_scores_every_article():
    def turns(text, *seconds):
        sizes = [64, 64, 64, 8]
        output = {"tokens": [1], "text": text}
        return [Reply([output] * n, x, 0, 0.0, "1") for n, x in zip(sizes, seconds, strict=True)]

    replies = {
        throughput.Entrant("jaxbart", "float32", 8): turns("Tide mill. Old wheel.", 1, 2, 4, 99),
        throughput.Entrant("ctranslate2", "float32", 8): turns("Tide mill.", 3, 3, 8, 1),
    }
    table = throughput.tabulate(replies, ["Old wheel. Tide mill."] * 200)
    assert table["ctranslate2 float32"]["jaxbart's speed-up"] == 2
    assert table["jaxbart float32"]["ROUGE-Lsum"] == 100


def test_a_release_runs_its_own_code(tmp_path):
    workers = tmp_path / "benchmarks/workers"
    shutil.copytree(ROOT / "benchmarks", workers.parent)
    worker = "from benchmarks.workers.protocol import serve; serve(lambda **_: None, 'earlier')"
    (workers / "with_jaxbart.py").write_text(worker)
    with Engine("jaxbart", "", "int8", release=Checkout(tmp_path)) as engine:
        assert engine.summarize([]).version == "earlier"


def test_the_least_times_count_barts_products_and_bytes():
    config, limits = Config.preset("bart-large"), Limits(1e9, 4e9, 1e9)
    products, attention = 12 * (4 + 8 + 2) * 1024**2 * 100, 12 * 2 * 1024 * 100**2
    least = limits.encoder_seconds(config, [100], "int8")
    assert least == pytest.approx((products + attention) / 4e9)
    weights, memory = 12 * (6 + 8) * 1024**2 + 1024 * config.vocab_size, 12 * 2 * 1024 * 100
    assert limits.token_seconds(config, [50, 150], 2, 8) == (weights * 2 / 8 + memory * 4) / 1e9


def test_divergence_is_the_mean_kl_from_the_exact_prediction():
    exact, rounded = np.array([[0.9, 0.1], [0.4, 0.6]]), np.array([[0.8, 0.2], [0.7, 0.3]])
    millinats = 1e3 * stats.entropy(exact, rounded, axis=1)
    found = divergence(np.log(exact), np.log(rounded), np.array([True, False]))
    assert list(found.values()) == pytest.approx([millinats.mean(), millinats[1], 50])
