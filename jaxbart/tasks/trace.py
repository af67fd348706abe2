"""Look inside one pass. The recording is a pass of its own, so it costs the fast path nothing."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxbart.errors import JaxbartError, require_integer
from jaxbart.functional import attention_weights, heads
from jaxbart.functional.ops import Ops
from jaxbart.functional.transformer import final_states
from jaxbart.host import require_memory
from jaxbart.tasks.generation import Generation
from jaxbart.tasks.runtime import Runtime
from jaxbart.tasks.score import Scorer
from jaxbart.tasks.sources import fitted, words_of
from jaxbart.text.examples import IGNORED, Example, pad_examples, read_by


class Step(NamedTuple):
    """One token of the output, and the model's own best guesses at it."""

    token: str
    probability: float
    candidates: list[tuple[str, float]]


@dataclass(frozen=True, kw_only=True)
class Trace:
    """`tokens` and `hidden_states` are by side; `attention` has encoder, causal and cross."""

    tokens: dict[str, list[str]]  # What each side reads.
    hidden_states: dict[str, Float[np.ndarray, "1+layers length model"]]  # From the embeddings on.
    attention: dict[str, Float[np.ndarray, "layers heads query key"]]
    shapes: dict[str, tuple[int, ...]]  # At each stage, in order.
    steps: list[Step]
    output: str  # The target, given or generated.


@dataclass(frozen=True)
class _Recorder(Ops):
    layer_inputs: list[Array] = field(default_factory=list)
    weights: list[Array] = field(default_factory=list)

    def layer(self, block: Any) -> Any:
        def recorded(params: Any, x: Array, *others: Any, **named: Any) -> Any:
            self.layer_inputs.append(x[0])
            return block(params, x, *others, **named)

        return recorded

    def attention(
        self, query: Array, key: Array, value: Array, mask: Array | None, **extras: Any
    ) -> Array:
        self.weights.append(attention_weights(query, key, mask, **extras)[0])
        return super().attention(query, key, value, mask, **extras)


def trace(
    runtime: Runtime, text: str, target: str | None, top_k: int, options: dict[str, Any]
) -> Trace:
    config, tokenizer, params = runtime.config, runtime.tokenizer, runtime.replicas(1)[0].params
    require_integer("candidates", top_k, 1, config.vocab_size)
    example, output = _example(runtime, text, target, options)
    ids = dict(
        zip(config.sides, (example[x] for x in ("source", "target") if x in example), strict=True)
    )
    maps = sum(config.stack(side).layers * config.stack(side).heads for side in config.sides)
    require_memory(
        8 * maps * max(map(len, ids.values())) ** 2, None, "This trace", "shorten the text"
    )

    batch = pad_examples(
        [example], 1, {x: len(example[x]) for x in ("source", "target") if x in example}
    )
    recorder = _Recorder()
    hidden = final_states(params, config, batch.source, batch.target, ops=recorder)[0]
    finals = [hidden]
    if len(ids) == 2:
        finals.insert(0, final_states(params, config, batch.source, None)[0])

    split = config.encoder_layers
    inputs = [x for x in (recorder.layer_inputs[:split], recorder.layer_inputs[split:]) if x]
    states = {side: np.stack([*x, last]) for side, x, last in zip(ids, inputs, finals, strict=True)}
    decoders = recorder.weights[split:]
    own, cross = (decoders[::2], decoders[1::2]) if config.has_encoder else (decoders, [])
    weights = {"encoder": recorder.weights[:split], "causal": own, "cross": cross}
    attention = {kind: np.stack(layers) for kind, layers in weights.items() if layers}

    shapes: dict[str, tuple[int, ...]] = {}
    for side, kinds in (("encoder", ["encoder"]), ("decoder", ["causal", "cross"])):
        if side in ids:
            shapes |= {
                f"{side} ids": (len(ids[side]),),
                f"{side} embeddings": states[side][0].shape,
            }
            shapes |= {f"{x} attention": attention[x].shape for x in kinds if x in attention}
            shapes[f"{side} output"] = states[side][-1].shape
    steps = []
    if config.head == "language":
        probabilities = np.asarray(jax.nn.softmax(heads.token_logits(params, config, hidden)))
        shapes["logits"] = probabilities.shape
        for label, row in zip(example["labels"], probabilities, strict=True):
            if label != IGNORED:
                best = [
                    (tokenizer.name(id), float(row[id])) for id in np.argsort(-row)[:top_k].tolist()
                ]
                steps.append(Step(tokenizer.name(label), float(row[label]), best))
    return Trace(
        tokens={side: list(map(tokenizer.name, read)) for side, read in ids.items()},
        hidden_states=dict(states.items()),
        attention=attention,
        shapes=shapes,
        steps=steps,
        output=output,
    )


def _example(
    runtime: Runtime, text: str, target: str | None, options: dict[str, Any]
) -> tuple[Example, str]:
    """What the model reads, with the labels that it is to predict; and those as text."""
    config, name = runtime.config, "The text"
    if config.head != "language":
        if target is not None or options:
            raise JaxbartError(
                "This model does not generate; leave out the target and any options."
            )
        tokens = fitted(runtime, name, "error", words_of(runtime.tokenizer, text, name))
        start = runtime.settings.options.get("decoder_start_token_id")
        return read_by(config, tokens.ids, tokens.types, start), ""
    if target is not None:
        if unused := options.keys() - {"task"}:
            raise JaxbartError(f"With a target nothing is generated; leave out {min(unused)}.")
        return Scorer(runtime, **options).prepare((text, target), name)[0], target

    generation = Generation(runtime, **options)
    [ids] = generation.prepare(text, name)
    [result] = generation.run([[ids]])
    prompt = list(generation.options.prompt) if config.has_encoder else ids
    labels = [IGNORED] * (len(prompt) - 1) + result.tokens
    source: Example = {"source": ids} if config.has_encoder else {}
    return source | {"target": prompt + result.tokens[:-1], "labels": labels}, result.text
