"""An encoder with settings of its own, and sources that are frames."""

from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import jaxbart
from jaxbart import JaxbartError, training
from jaxbart.training.run.history import read_metrics
from tests.support import normal, same_params, write_rows

SIZES = {
    "vocab_size": 300,
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "init_std": 0.5,
}
OWN = {"encoder_width": 32, "encoder_max_positions": 12, "encoder_position_type": "rotary"}
CONFIG = jaxbart.Config.preset(
    "transformer-tiny", source_features=5, source_strides=(2, 1), **SIZES, **OWN
)


def test_the_engine_and_a_padded_batch_decode_frames_alike_and_the_model_is_stored(tmp_path):
    model, frames = jaxbart.from_config(CONFIG), np.asarray(normal(0, 2, 24, 5))
    results = model.generate([frames[0], frames[1, :7]], max_new_tokens=20)
    search = jax.jit(
        partial(jaxbart.generate_tokens, config=CONFIG, options=model.options(max_new_tokens=20))
    )
    found = search(model.params, frames, source_mask=np.arange(24) < np.array([[24], [7]]))
    assert_allclose(found.log_probs[:, 0], [x.log_probs for x in results], atol=1e-3)
    assert results[0].log_probs != results[1].log_probs
    model.save(tmp_path / "model")
    loaded = jaxbart.load(tmp_path / "model")
    assert (loaded.config, same_params(loaded.params, model.params)) == (CONFIG, True)


def test_a_text_encoder_has_its_own_width_and_length():
    model = jaxbart.from_config(jaxbart.Config.preset("transformer-tiny", **SIZES, **OWN))
    assert model.params["source_embedding"]["weight"].shape == (300, 32)
    [scored] = model.score([([5] * 12, [6] * 12)])
    assert len(scored.tokens) == 12
    with pytest.raises(JaxbartError, match="at most 12"):
        model.generate([[5] * 13])


def test_a_front_end_may_be_the_users():
    module = jaxbart.nn.EncoderDecoder(CONFIG, rngs=nnx.Rngs(0))
    call = partial(jax.eval_shape, lambda x: x(normal(0, 1, 8, 5), np.zeros((1, 3), int)))
    module.front_end = nnx.Conv(5, 32, 3, 2, rngs=nnx.Rngs(0))
    assert call(module).shape == (1, 3, 300)
    module.front_end = nnx.Conv(5, 32, 3, rngs=nnx.Rngs(0))
    with pytest.raises(
        JaxbartError, match=r"gives \(1, 8, 32\), and the encoder needs \(1, 4, 32\)"
    ):
        call(module)


def test_an_objective_may_give_frames_and_bench_times_them(tmp_path):
    class Describe(training.Objective):
        columns = ("frames", "text")

        def examples_of(self, frames, text):
            ids = self.tokenizer.encode(text)
            yield {"source": frames, "target": [0, *ids[:-1]], "labels": ids}

    rows = [{"frames": normal(n, n, 5).tolist(), "text": "the mill"} for n in (3, 20)]
    architecture = SIZES | {"source_features": 5, "source_strides": [2]}
    del architecture["vocab_size"]
    settings = {
        "steps": 1,
        "batch_tokens": 32,
        "architecture": architecture,
        "out": tmp_path / "run",
    }
    path = write_rows(tmp_path / "rows.jsonl", rows)
    training.train(
        training.Recipe(preset="transformer-tiny", objective=Describe, train=path, **settings)
    )
    assert 0 < next(read_metrics(tmp_path / "run"))["loss"] < 99
    [found] = jaxbart.bench(CONFIG, output_length=2, rounds=1).measurements
    assert (found.case.length, found.encoder_seconds > 0) == (12, True)
