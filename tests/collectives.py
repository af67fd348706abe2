"""Run by test_sharding.py on four simulated devices: what each kind of sharding compiles to.

Each count is the least that its method needs. XLA may join independent collectives into one
operation, so it is their arrays that are counted.
"""

import math
import re
from collections import Counter
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import optax
from flax import nnx
from numpy.testing import assert_allclose

import jaxbart
import tests.compiling  # noqa: F401
from jaxbart.decoding import Options
from jaxbart.decoding.plan import make_plan
from jaxbart.engine import programs
from jaxbart.engine.weights import FlatModel
from jaxbart.functional.params import parameter_shapes
from jaxbart.layers.head_order import place
from jaxbart.layers.transformer import Transformer
from jaxbart.sharding import lay_out
from jaxbart.training import Recipe, TrainState, seq2seq_batch, train_step
from jaxbart.training.sharding import Placement, gathered
from jaxbart.training.step.trainable import merged, split_weights

# The sizes differ, so that an array's shape tells what it is.
ROWS, SOURCE, TARGET, WIDTH, VOCAB, BEAMS = 4, 7, 5, 32, 40, 3
SIZES = {"layers": 1, "attention_heads": 8, "ffn_dim": 48}
SIZES = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in SIZES.items()}
BART = jaxbart.Config(
    vocab_size=VOCAB, d_model=WIDTH, max_position_embeddings=12, attention_dropout=0.1, **SIZES
)
GROUPED = replace(
    BART,
    encoder_key_value_heads=4,
    decoder_key_value_heads=4,
    position_embedding_type="rotary",
    query_key_norm=True,
)
FEW_GROUPS = replace(GROUPED, encoder_key_value_heads=2, decoder_key_value_heads=2)
RANDOM = np.random.default_rng(0)
IDS = RANDOM.integers(VOCAB, size=(ROWS, SOURCE))
KINDS = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"


def weights(config):
    draw = partial(RANDOM.normal, 0, 0.3)
    return jax.tree.map(lambda x: np.float32(draw(x.shape)), parameter_shapes(config))


def collectives(compiled):
    """How many arrays there are of each kind and shape."""
    operations = re.findall(rf"= (.*?) ({KINDS})(?:-start)?\(", compiled.as_text())
    return Counter(
        (kind, tuple(int(size) for size in sizes.split(",") if size))
        for arrays, kind in operations
        for sizes in re.findall(r"\w\[([\d,]*)\]", arrays)
    )


def inference(config, sublayers):
    """Tensor sharding sums the output of each divided sublayer (Shoeybi et al. 2019)."""
    whole = Transformer(weights(config), config)
    model, x = place(whole, lay_out(config, "tensor")), RANDOM.normal(size=(ROWS, SOURCE, WIDTH))
    call = jax.jit(lambda model, x: model.encoder.layers[0](x))
    layer = call.lower(model, x).compile()
    assert collectives(layer) == {("all-reduce", x.shape): sublayers["encoder"]}
    assert_allclose(layer(model, x), call(whole, x), atol=1e-4)

    options = Options(decoder_start_token_id=0, num_beams=BEAMS, no_repeat_ngram_size=2)
    flat, plan = FlatModel.of(model), make_plan(replace(options, max_new_tokens=TARGET))
    state = programs.empty_state(flat, plan, slots=ROWS, max_source_length=SOURCE)
    step = programs.advance.jitted(fixed_steps=1).trace(
        flat, state, np.ones(ROWS, bool), np.int32(1)
    )
    # A divided vocabulary adds a sum for the embedding, and the logits are gathered once.
    assert (found := collectives(step.lower().compile())) == {
        ("all-reduce", (ROWS, BEAMS, WIDTH)): sublayers["decoder"] + 1,
        ("all-gather", (ROWS, BEAMS, VOCAB)): 1,
    }, found


def training(config, *placings):
    params, optimizer = weights(config), optax.sgd(1.0)
    batch = jax.tree.map(np.asarray, seq2seq_batch(config, IDS, IDS[:, :TARGET], 0))
    step = partial(train_step, config=config, optimizer=optimizer)
    expected, _ = jax.jit(step)(TrainState.create(params, optimizer, jax.random.key(0)), batch)
    for strategy, tensor_devices in placings:
        placement = Placement(config, strategy, tensor_devices, params)
        state = placement.new_state(params, optimizer, 0)
        inputs = (state, placement.put_batch(batch, ROWS), placement.put_frozen(None))
        outputs = (placement.of_state(state), placement.replicated)
        compiled = jax.jit(step, out_shardings=outputs).lower(*inputs).compile()
        updated = gathered(placement.order.restore(compiled(*inputs)[0].params))
        jax.tree.map(partial(assert_allclose, atol=1e-4), updated, expected.params)
        check_train_step(
            collectives(compiled), state.params, strategy, ROWS // placement.row_shares
        )


def check_train_step(found, params, strategy, rows):
    def elements(kind, is_counted):
        return sum(n * math.prod(x) for (k, x), n in found.items() if k == kind and is_counted(x))

    def is_activation(shape):
        return len(shape) > 1 and shape[1] in (SOURCE, TARGET)

    def is_matrix(shape):
        return len(shape) > 1 and not is_activation(shape)

    kinds = {"all-reduce", "all-gather"} if strategy == "full" else {"all-reduce"}
    assert {kind for kind, _ in found} == kinds, found
    activations = {x: n for (_, x), n in found.items() if is_activation(x) and len(x) > 2}
    if strategy == "tensor":
        # One sum forward and one backward for each sublayer, and one for each embedding. Besides,
        # the source's gradient is summed for cross-attention, and the logits' for the decoder.
        source, target = (rows, SOURCE, WIDTH), (rows, TARGET, WIDTH)
        assert activations == {source: 2 * 2 + 1 + 1, target: 2 * 3 + 1 + 1}, found
    else:
        assert not any(is_activation(shape) for _, shape in found), found

    # Devices with different rows sum each gradient once, and the tied embedding's for each use.
    matrices = [x for x in jax.tree.leaves(params) if x.ndim > 1]
    held = [x if strategy == "full" else x.addressable_shards[0].data for x in matrices]
    least = sum(x.size for x in held) * (rows < ROWS)
    assert least <= elements("all-reduce", is_matrix) <= (least and least + 2 * VOCAB * WIDTH), (
        found
    )
    share = sum(x.addressable_shards[0].data.size for x in matrices) / sum(x.size for x in matrices)
    assert share == 1 if strategy == "data" else share < (0.3 if rows != 2 else 0.55)
    if strategy == "full":
        assert elements("all-gather", is_matrix) <= least, found


def partly_trained(weights, recipe):
    """Adapters and replaced layers give the same logits, and merge into the stored order."""
    trained, frozen = split_weights(recipe, weights)
    trained = jax.tree.map(lambda x: np.float32(RANDOM.normal(0, 0.3, x.shape)), trained)
    placement = Placement(GROUPED, "tensor", 2, weights)
    placed = placement.put_state(trained), placement.put_frozen(frozen)

    @jax.jit
    def encode(trained, frozen):
        return jaxbart.functional.encode(frozen.attach(trained, None), GROUPED, IDS)

    assert_allclose(encode(*placed), encode(trained, frozen), atol=1e-4)
    found, expected = merged(*gathered(placed)), merged(trained, frozen)
    jax.tree.map(partial(assert_allclose, atol=1e-6), found, expected)


module = jaxbart.nn.Bart.from_params(GROUPED, jax.device_put(weights(GROUPED)))
attention = module.encoder.layers[0].self_attention
attention.query_key_value = nnx.LoRA(
    WIDTH, 2, 64, base_module=attention.query_key_value, rngs=nnx.Rngs(0)
)
partly_trained(module, Recipe(train="unused", out="unused"))
partly_trained(weights(GROUPED), Recipe(train="unused", out="unused", model="any", lora_rank=2))
for config in (BART, GROUPED):
    inference(config, {"encoder": 2, "decoder": 3})
inference(FEW_GROUPS, {"encoder": 1, "decoder": 1})  # Only the feed-forward networks are divided.
training(BART, ("full", None), ("tensor", 4))
training(GROUPED, ("data", None), ("full", None), ("tensor", 2))
