import os
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from benchmarks import engines, scoreboard
from benchmarks.divergence import divergence
from benchmarks.engines import Engine, Reply
from tests.support import TINY, reference


def test_the_worker_reports_what_the_model_generates():
    generation = reference("generation.json")
    with Engine("jaxbart", str(TINY), "float32") as engine:
        reply = engine.run(generation["texts"])
    assert [[x["tokens"]] for x in reply.outputs] == generation["cases"][0]["tokens"]


def test_the_speeds_of_a_process_on_each_core_add_up(monkeypatch):
    def pinned(*_, core):
        def run(texts, _):
            return Reply([{"tokens": x} for x in texts], 1 + core, 10)

        return SimpleNamespace(run=run)

    monkeypatch.setattr(engines, "Engine", pinned)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 3}, raising=False)
    texts = [[1] * 5, [2] * 4, [3]]
    reply = engines.EngineOnEachCore("jaxbart").run(texts)
    assert [x["tokens"] for x in reply.outputs] == texts
    assert (reply.work / reply.seconds, reply.peak_memory_bytes) == (pytest.approx(6 + 1), 20)


def test_speed_is_tokens_in_the_median_round():
    def rounds(texts, *seconds):
        return [Reply([{"tokens": x.split(), "text": x} for x in texts], x, 10**9) for x in seconds]

    found = scoreboard.figures(rounds(["a b c", "d"], 9, 4, 3), rounds(["a", "d"], 1, 8, 9))
    assert (found["speed-up"], found["output length"], found["same outputs"]) == (4, [2, 1], 0.5)


def test_a_release_runs_its_own_code(tmp_path, capfd):
    (tmp_path / "jaxbart").mkdir()
    (tmp_path / "jaxbart/__init__.py").write_text("raise SystemExit('the earlier one')")
    with Engine("jaxbart", "", "int8", release=str(tmp_path)) as engine, pytest.raises(SystemExit):
        engine.run([])
    assert "the earlier one" in capfd.readouterr().err


def test_divergence_is_the_mean_kl_from_the_exact_prediction():
    exact, rounded = np.array([[0.9, 0.1], [0.4, 0.6]]), np.array([[0.8, 0.2], [0.7, 0.3]])
    millinats = 1e3 * stats.entropy(exact, rounded, axis=1)
    found = divergence(np.log(exact), np.log(rounded), np.array([True, False]))
    assert list(found.values()) == pytest.approx([millinats.mean(), millinats[1], 50])
