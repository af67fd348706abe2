"""Decode a batch from start to end, and read the results."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxbart.decoding.loop import (
    State,
    Step,
    as_stepped,
    begin,
    decoding_step,
    prefill,
    scan_steps,
)
from jaxbart.decoding.options import Options
from jaxbart.decoding.phrases import Phrases
from jaxbart.decoding.plan import Plan, make_plan
from jaxbart.decoding.processors import NO_TOKEN
from jaxbart.decoding.search import Hypotheses
from jaxbart.errors import JaxbartError, is_list_of, require, require_integer

# An accelerator waits for the host at each check of a `while_loop`, but not within a scan.
_STEPS_PER_CHECK = 8


class Sequences(NamedTuple):
    """`num_return_sequences` results for each input. Beams come best first.

    Attributes:
        tokens: the generated ids, padded with `pad_token_id`.
        lengths: the number of generated ids; 0 if the options banned every token.
        log_probs: the model's own log-probability of each token; 0 after the end.
        ended: whether the last token is an EOS, or completes a stop string.

    Examples:
        >>> model = jaxbart.from_config(tiny)
        >>> ids, options = jnp.array([[5, 6, 7]]), model.options(max_new_tokens=4)
        >>> found = jaxbart.generate_tokens(model.params, ids, config=tiny, options=options)
        >>> found.tokens.shape, found.ended.tolist()
        ((1, 1, 4), [[False]])
    """

    tokens: Int[Array, "batch sequence token"]
    lengths: Int[Array, "batch sequence"]
    log_probs: Float[Array, "batch sequence token"]
    ended: Bool[Array, "batch sequence"]

    @property
    def scores(self) -> Float[Array, "batch sequence"]:
        """The summed log-probability of each sequence."""
        return self.log_probs.sum(-1)


def read_sequences(state: State) -> Sequences:
    plan, search = state.plan, state.search
    hypotheses, width = search.finished, plan.max_output_length
    if plan.groups > 1:  # Each group has kept its own best.
        hypotheses = jax.vmap(Hypotheses.take)(hypotheses, jnp.argsort(-hypotheses.scores))

    def generated(beams: Array, start: Array) -> Array:
        return lax.dynamic_slice_in_dim(beams[: plan.returned], start, width, axis=1)

    tokens = jax.vmap(generated)(hypotheses.tokens, search.prompt_length)
    log_probs = jax.vmap(generated)(hypotheses.log_probs, search.prompt_length)
    present = (tokens != NO_TOKEN) & (hypotheses.scores[:, : plan.returned, None] > -jnp.inf)
    has_eos = (present & (tokens[..., None] == plan.eos_ids[:, None, None]).any(-1)).any(-1)
    return Sequences(
        tokens=jnp.where(present, tokens, jnp.reshape(plan.pad_id, (-1, 1, 1))),
        lengths=present.sum(-1),
        log_probs=jnp.where(present, log_probs, 0),
        ended=has_eos | (present.any(-1) & hypotheses.have_stopped(plan)[:, : plan.returned]),
    )


def for_each_input(options: Options | Sequence[Options], batch: int) -> list[Options]:
    """A list of the one `Options` that all inputs share, or of one for each."""
    if isinstance(options, Options):
        return [options]
    holds = is_list_of(options, lambda x: isinstance(x, Options)) and len(options) == batch
    require(holds, "options", options, f"an Options, or one for each of the {batch} inputs")
    return list(options)


def padded_ids(runs: Sequence[Sequence[int]], batch: int) -> Int[Array, "batch token"]:
    """A row for each input, from one run of ids for all or one for each."""
    width = max(map(len, runs))
    rows = np.array([[*run, *[NO_TOKEN] * (width - len(run))] for run in runs], np.int32)
    return jnp.broadcast_to(rows, (batch, width))


def with_prefixes(
    prompts: Int[Array, "batch prompt"], each: Sequence[Options]
) -> tuple[Int[Array, "batch longer"], list[Options]]:
    """Move each `decoder_prefix` out of the options, to between its prompt and the padding."""
    ids = padded_ids([options.decoder_prefix for options in each], prompts.shape[0])
    if ids.shape[1] == 0:
        return prompts, list(each)
    places = (prompts != NO_TOKEN).sum(-1, keepdims=True) + jnp.arange(ids.shape[1])
    longer = jnp.pad(jnp.int32(prompts), ((0, 0), (0, ids.shape[1])), constant_values=NO_TOKEN)
    longer = jnp.put_along_axis(longer, places, ids, 1, inplace=False)
    return longer, [replace(options, decoder_prefix=()) for options in each]


def generate(
    step: Step,
    make_cache: Callable[[int], Any],
    options: Options | Sequence[Options],
    *,
    source: Int[Array, "batch source"],
    prompts: Int[Array, "batch prompt"] | None = None,
    required_phrases: Int[Array, "batch phrase token"] | None = None,
    key: Array | None = None,
    draft_length: int = 0,
) -> Sequences:
    """Greedy decoding, sampling or beam search for any model, as one traceable function.

    Args:
        step: `(cache, rows) -> (logits, cache)`; see `Rows`.
        make_cache: `make_cache(slots)` returns an empty cache for `slots` tokens of each input.
        options: how to decode; or a list, with options for each input that compile alike.
        source: the inputs' ids, with -1 as padding, for drafts and logits processors. A model
            without a source passes an array of shape `(batch, 1)` filled with -1.
        prompts: what each output continues, with -1 as padding on the right. They take the place
            of the start token, and `decoder_prefix` follows them.
        required_phrases: each input's own, with -1 as padding. Unlike the option, they may be
            traced. An input whose phrases do not fit gets sequences of length 0.
        key: needed for sampling. Input `i` draws with `fold_in(key, i)`.
        draft_length: how many tokens copied from the source to check in each step.

    Examples:
        >>> bigrams = jnp.log(jnp.array([[1, 1, 1, 1], [1, 1, 7, 1], [6, 1, 1, 2], [7, 1, 1, 1]]))
        >>> found = generate(
        ...     lambda cache, rows: (bigrams[rows.tokens], cache),
        ...     lambda slots: None,
        ...     Options(decoder_start_token_id=1, eos_token_id=0, num_beams=2, max_new_tokens=3),
        ...     source=jnp.full((1, 1), -1),
        ...     required_phrases=jnp.array([[[3]]]),
        ... )
        >>> found.tokens.tolist()
        [[[2, 3, 0]]]
    """
    require_integer("draft_length", draft_length, 0, 64)
    batch = jnp.shape(source)[0]  # `len` would refuse a size that `jax.export` leaves open.
    each = for_each_input(options, batch)
    if key is None and each[0].do_sample:
        raise JaxbartError("do_sample needs a key, such as key=jax.random.key(0).")
    if prompts is not None:
        prompts, each = with_prefixes(prompts, each)
    width = max(options.longest - len(options.prompt) for options in each)
    prompt_width = max(len(x.prompt) for x in each) if prompts is None else prompts.shape[1]
    plans = [
        make_plan(x, draft_length, max_prompt_length=prompt_width, max_output_length=width)
        for x in each
    ]
    # A search has no derivative, not even by a traced temperature.
    plan = lax.stop_gradient(_stacked(plans, each, batch))
    if prompts is not None:
        plan = replace(plan, prompt=jnp.int32(prompts))
    if required_phrases is not None:
        plan = replace(plan, phrases=_given_phrases(required_phrases, each, batch))

    key = jax.random.key(0) if key is None else key
    keys = jax.vmap(lambda: key, axis_size=batch)()
    cache = prefill(step, make_cache(plan.slots), jnp.asarray(plan.prompt), plan.slots)
    if jax.default_backend() == "cpu":
        advance = partial(decoding_step, step, in_turn=True)
    else:
        advance = partial(scan_steps, step, steps=_STEPS_PER_CHECK)
    state = begin(plan, cache, jnp.asarray(source, jnp.int32), keys)
    state = lax.while_loop(lambda state: ~state.search.done.all(), advance, as_stepped(step, state))
    found = read_sequences(state)
    return found._replace(tokens=found.tokens[..., :width], log_probs=found.log_probs[..., :width])


def _stacked(plans: Sequence[Plan], each: Sequence[Options], batch: int) -> Plan:
    """The plan of a batch, from one for all inputs or one for each."""
    if len(plans) == 1:
        return jax.vmap(lambda: plans[0], axis_size=batch)()
    if any(options.required_phrases for options in each):
        pairs = zip(plans, each, strict=True)
        plans = [replace(plan, phrases=Phrases.of(options, each)) for plan, options in pairs]
    forms = {(jax.tree.structure(x), *map(np.shape, jax.tree.leaves(x))) for x in plans}
    if len(forms) > 1:
        raise JaxbartError(
            "The inputs' options need different compiled searches (see What compiles, in "
            "docs/decoding.md); decode those inputs in separate calls."
        )
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *plans)


def _given_phrases(tokens: Array, each: Sequence[Options], batch: int) -> Phrases:
    for options in each:
        options.check_can_require_phrases()
        if options.required_phrases:
            raise JaxbartError("Give required_phrases as an array or in the options, not both.")
    tokens = jnp.asarray(tokens, jnp.int32)
    holds = tokens.ndim == 3 and tokens.shape[0] == batch and 0 not in tokens.shape
    require(holds, "The shape of required_phrases", tokens.shape, f"({batch}, phrases, tokens)")
    return Phrases(tokens, jnp.broadcast_to(jnp.array([x.phrases_in_order for x in each]), batch))
