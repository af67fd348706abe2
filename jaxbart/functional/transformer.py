"""The Transformer in its three shapes, as functions of its parameters."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxbart.config import Config
from jaxbart.errors import JaxbartError
from jaxbart.functional.backend import PLAIN, Backend
from jaxbart.functional.cache import KeyValues
from jaxbart.functional.checks import check_ids
from jaxbart.functional.dropout import split_key
from jaxbart.functional.heads import token_logits
from jaxbart.functional.masks import causal_mask
from jaxbart.functional.multi_head import project_memory
from jaxbart.functional.params import Params
from jaxbart.functional.stack import run_stack


class Tokens(NamedTuple):
    """Rows of tokens. A row may hold several examples, which never attend to one another."""

    ids: Int[Array, "*batch length"]
    positions: Int[Array, "*#batch length"]  # Within the example.
    examples: Int[Array, "*batch length"]  # Numbered from 1 in each row; 0 at padding.
    types: Int[Array, "*batch length"] | None = None  # 1 in the second text of BERT's pair.

    @staticmethod
    def padded(
        config: Config, ids: Array, mask: Array | None = None, types: Array | None = None
    ) -> "Tokens":
        """One example in each row. `mask` is false at padding."""
        examples = jnp.ones(ids.shape, int) if mask is None else jnp.asarray(mask, bool).astype(int)
        positions = jnp.arange(ids.shape[-1])
        if config.positions_skip_padding or not config.has_encoder:
            positions = jnp.maximum(examples.cumsum(-1) - 1, 0)
        return Tokens(ids, positions, examples, types)

    @property
    def present(self) -> Bool[Array, "*batch length"]:
        return self.examples > 0

    def sees(self, keys: "Tokens") -> Bool[Array, "*batch query key"]:
        return (self.examples[..., None] == keys.examples[..., None, :]) & self.present[..., None]


def _for_every_query(mask: Array | None) -> Bool[Array, "*batch 1 key"] | None:
    return None if mask is None else jnp.asarray(mask, bool)[..., None, :]


@jax.named_scope("encoder")
def encode(
    params: Params,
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
    return run_stack(
        params,
        config,
        "encoder",
        ids,
        positions=Tokens.padded(config, ids, mask).positions,
        mask=_for_every_query(mask),
        types=type_ids,
        dropout_key=dropout_key,
        backend=backend,
    )[0]


@jax.named_scope("memory")
def project_memories(
    params: Params,
    config: Config,
    encoded: Float[Array, "*batch source model"],
    backend: Backend = PLAIN,
) -> list[KeyValues]:
    """What each decoder layer reads of an encoded source."""
    heads = config.decoder_attention_heads
    return [
        project_memory(layer["cross_attention"], encoded, heads=heads, backend=backend)
        for layer in params["decoder"]["layers"]
    ]


@jax.named_scope("decoder")
def decode(
    params: Params,
    config: Config,
    ids: Int[Array, "*batch query"],
    memories: Sequence[KeyValues],
    source_mask: Bool[Array, "*batch source"] | None,
    *,
    positions: Int[Array, "*#batch query"],
    mask: Bool[Array, "*#batch query key"],
    caches: Sequence[KeyValues] = (),
    offset: Int[Array, "#batch"] | None = None,
    dropout_key: Array | None = None,
    backend: Backend = PLAIN,
) -> tuple[Float[Array, "*batch query model"], list[KeyValues]]:
    """The decoder, on a whole target or on rows appended to `caches` at `offset`."""
    return run_stack(
        params,
        config,
        "decoder",
        ids,
        positions=positions,
        mask=mask,
        memories=memories,
        memory_mask=_for_every_query(source_mask),
        caches=caches,
        offset=offset,
        dropout_key=dropout_key,
        backend=backend,
    )


def final_states(
    params: Params,
    config: Config,
    source: Tokens | None,
    target: Tokens | None,
    *,
    dropout_key: Array | None = None,
    backend: Backend = PLAIN,
) -> Float[Array, "*batch length model"]:
    """The decoder's output for a `target`, and without one the encoder's for the `source`."""
    encoder_key, decoder_key = split_key(dropout_key, 2)
    memories: list[KeyValues] = []
    if source is not None:
        with jax.named_scope("encoder"):
            hidden, _ = run_stack(
                params,
                config,
                "encoder",
                source.ids,
                positions=source.positions,
                mask=source.sees(source),
                types=source.types,
                dropout_key=encoder_key,
                backend=backend.only(source.present),
            )
    if target is not None:
        if source is not None:
            memories = project_memories(params, config, hidden, backend.only(source.present))
        with jax.named_scope("decoder"):
            hidden, _ = run_stack(
                params,
                config,
                "decoder",
                target.ids,
                positions=target.positions,
                mask=target.sees(target) & causal_mask(target.ids.shape[-1]),
                memories=memories,
                memory_mask=None if source is None else target.sees(source),
                dropout_key=decoder_key,
                backend=backend.only(target.present),
            )
    return hidden


def forward(
    params: Params,
    config: Config,
    source_ids: Int[Array, "*batch source"],
    target_ids: Int[Array, "*batch target"],
    *,
    source_mask: Bool[Array, "*batch source"] | None = None,
    dropout_key: Array | None = None,
) -> Float[Array, "*batch target vocab"]:
    """An encoder-decoder's logits for the token after each of `target_ids`.

    These begin with the start token.
    """
    if len(config.sides) < 2 or config.head != "language":
        raise JaxbartError("forward needs an encoder-decoder that generates; call the module.")
    check_ids(source_ids, config, "source_ids")
    check_ids(target_ids, config, "target_ids")
    source = Tokens.padded(config, source_ids, source_mask)
    target = Tokens.padded(config, target_ids)
    hidden = final_states(params, config, source, target, dropout_key=dropout_key)
    return token_logits(params, config, hidden)
