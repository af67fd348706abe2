"""The Transformer in its three shapes. `params` is a dictionary, or a model of `jaxbart.nn`."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxbart.config import Config, Side
from jaxbart.errors import JaxbartError
from jaxbart.functional.backend import PLAIN, Backend
from jaxbart.functional.checks import check_ids, check_vectors
from jaxbart.functional.dropout import split_key
from jaxbart.functional.heads import token_logits
from jaxbart.functional.masks import Mask
from jaxbart.functional.meshes import on_any_mesh
from jaxbart.functional.network import Weights, network_of


class Tokens(NamedTuple):
    """Rows of tokens. A row may hold several examples, which never attend to one another."""

    # Or, in their place, vectors of shape [*batch, length, model].
    ids: Int[Array, "*batch length"]
    positions: Int[Array, "*#batch length"]  # Within the example.
    examples: Int[Array, "*batch length"]  # Numbered from 1 in each row; 0 at padding.
    types: Int[Array, "*batch length"] | None = None  # 1 in the second text of BERT's pair.

    @staticmethod
    def padded(
        config: Config, ids: Array, mask: Array | None = None, types: Array | None = None
    ) -> "Tokens":
        """One example in each row. `mask` is false at padding."""
        rows = ids.shape[:-1] if _are_vectors(ids) else ids.shape
        examples = jnp.ones(rows, int) if mask is None else jnp.asarray(mask, bool).astype(int)
        positions = jnp.arange(rows[-1])
        if config.positions_skip_padding or not config.has_encoder:
            positions = jnp.maximum(examples.cumsum(-1) - 1, 0)
        return Tokens(ids, positions, examples, types)

    @property
    def present(self) -> Bool[Array, "*batch length"]:
        return self.examples > 0

    def sees(self, keys: "Tokens") -> Mask:
        return Mask(key_segments=keys.examples, query_segments=self.examples)


def given_tokens(
    config: Config,
    name: str,
    ids: Array | None,
    mask: Array | None = None,
    types: Array | None = None,
    **vectors: Array | None,
) -> Tokens:
    """A caller's `ids`, or one of the arguments that can stand in for them, checked."""
    given = {key: x for key, x in {name: ids, **vectors}.items() if x is not None}
    if len(given) != 1:
        raise JaxbartError(f"Give one of {', '.join([name, *vectors])}, and None for the others.")
    [(key, array)] = given.items()
    if key == name:
        check_ids(array, config, name)
    else:
        check_vectors(array, config, key, has_positions=key != "encoder_outputs")
    return Tokens.padded(config, array, mask, types)


def embed_tokens(params: Weights, config: Config, ids: Array) -> Float[Array, "*rows model"]:
    if _are_vectors(ids):
        return jnp.asarray(ids)
    x = network_of(params, config).embed(ids)
    return x * math.sqrt(config.d_model) if config.scale_embedding else x


def run_stack(
    params: Weights, config: Config, side: Side, ids: Array, *memories: Any, **context: Any
) -> Float[Array, "*batch length model"]:
    """The encoder or the decoder, from ids. `apply_stack` has the other arguments."""
    with jax.named_scope(side):
        x = embed_tokens(params, config, ids)
        return network_of(params, config).stack(side)(x, *memories, **context)


@on_any_mesh
def encode(
    params: Weights,
    config: Config,
    ids: Int[Array, "*batch source"],
    mask: Bool[Array, "*batch source"] | None = None,
    *,
    type_ids: Int[Array, "*batch source"] | None = None,
    dropout_key: Array | None = None,
    backend: Backend = PLAIN,
) -> Float[Array, "*batch source model"]:
    """The bidirectional encoder. `mask` is false at padding."""
    if not config.has_encoder:
        raise JaxbartError("This model has no encoder; call its module for logits.")
    source = Tokens.padded(config, ids, mask)
    return run_stack(
        params,
        config,
        "encoder",
        ids,
        positions=source.positions,
        types=type_ids,
        mask=Mask(key_segments=None if mask is None else source.examples),
        dropout_key=dropout_key,
        backend=backend,
    )


@jax.named_scope("memory")
def project_memories(
    params: Weights,
    config: Config,
    encoded: Float[Array, "*batch source model"],
    backend: Backend = PLAIN,
) -> list[Any]:
    """What each decoder layer reads of an encoded source."""
    return [
        project(encoded, backend) for project in network_of(params, config).memory_projections()
    ]


@on_any_mesh
def final_states(
    params: Weights,
    config: Config,
    source: Tokens | None,
    target: Tokens | None,
    *,
    is_encoded: bool = False,
    dropout_key: Array | None = None,
    remat: bool = False,
    record: Callable[[Array], None] | None = None,
    backend: Backend = PLAIN,
) -> Float[Array, "*batch length model"]:
    """The decoder's output for a `target`, and without one the encoder's for the `source`.

    With `is_encoded`, the source's vectors are the encoder's output already.
    """
    keys = dict(zip(("encoder", "decoder"), split_key(dropout_key, 2), strict=True))
    backend = replace(backend, cache_dtype=None, int8_memory=False)

    def run(side: Side, tokens: Tokens, *memories: Any, **context: Any) -> Array:
        return run_stack(
            params,
            config,
            side,
            tokens.ids,
            *memories,
            positions=tokens.positions,
            types=tokens.types,
            mask=replace(tokens.sees(tokens), causal=side == "decoder"),
            dropout_key=keys[side],
            remat=remat,
            record=record,
            backend=backend.only(tokens.present),
            **context,
        )

    if source is None:
        assert target is not None
        return run("decoder", target)
    encoded = source.ids if is_encoded else run("encoder", source)
    if target is None:
        return encoded
    memories = project_memories(params, config, encoded, backend.only(source.present))
    return run("decoder", target, memories, memory_mask=target.sees(source))


def forward(
    params: Weights,
    config: Config,
    source_ids: Int[Array, "*batch source"] | None,
    target_ids: Int[Array, "*batch target"],
    *,
    source_mask: Bool[Array, "*batch source"] | None = None,
    inputs_embeds: Float[Array, "*batch source model"] | None = None,
    encoder_outputs: Float[Array, "*batch source model"] | None = None,
    dropout_key: Array | None = None,
) -> Float[Array, "*batch target vocab"]:
    """An encoder-decoder's logits for the token after each of `target_ids`.

    Args:
        source_ids: or None, with one of the two arguments that take their place.
        target_ids: these begin with the start token.
        source_mask: false at padding.
        inputs_embeds: the source's embeddings, to which the encoder adds positions.
        encoder_outputs: what the decoder attends to, from an encoder of your own.
        dropout_key: without one, there is no dropout.
    """
    if len(config.sides) < 2 or config.head != "language":
        raise JaxbartError("forward needs an encoder-decoder that generates; call the module.")
    vectors = {"inputs_embeds": inputs_embeds, "encoder_outputs": encoder_outputs}
    source = given_tokens(config, "source_ids", source_ids, source_mask, **vectors)
    target = given_tokens(config, "target_ids", target_ids)
    is_encoded = encoder_outputs is not None
    hidden = final_states(
        params, config, source, target, is_encoded=is_encoded, dropout_key=dropout_key
    )
    return token_logits(params, config, hidden)


def _are_vectors(ids: Array) -> bool:
    return jnp.issubdtype(ids.dtype, jnp.floating)
