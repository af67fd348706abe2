"""Rows of tokens as a model reads them, and checks of ids: JAX never raises on a bad index."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxbart.config import Config, Side
from jaxbart.errors import JaxbartError
from jaxbart.functional.masks import Mask

# An encoder's input: token ids or, if its config has `source_features`, frames.
Source = Int[Array, "*batch source"] | Float[Array, "*batch source features"]


class Tokens(NamedTuple):
    """Rows of tokens. A row may hold several examples, which never attend to one another."""

    # Or, in their place, vectors of shape [*batch, length, model].
    ids: Int[Array, "*batch length"]
    positions: Int[Array, "*#batch length"]  # Within the example.
    examples: Int[Array, "*batch length"]  # Numbered from 1 in each row; 0 at padding.
    types: Int[Array, "*batch length"] | None = None  # 1 in the second text of BERT's pair.
    # For an encoder with a front end, which reads these and not `ids`: one example in each row.
    frames: Float[Array, "*batch frames features"] | None = None

    @staticmethod
    def padded(
        config: Config, ids: Array, mask: Array | None = None, types: Array | None = None
    ) -> "Tokens":
        """One example in each row. `mask` is false at padding."""
        rows = ids.shape[:-1] if are_vectors(ids) else ids.shape
        examples = jnp.ones(rows, int) if mask is None else jnp.asarray(mask, bool).astype(int)
        positions = jnp.arange(rows[-1])
        if config.positions_skip_padding or not config.has_encoder:
            positions = jnp.maximum(examples.cumsum(-1) - 1, 0)
        return Tokens(ids, positions, examples, types)

    @staticmethod
    def of_frames(config: Config, frames: Array, mask: Array | None = None) -> "Tokens":
        """`mask` is false at frames of padding."""
        step = config.frames_per_position
        if mask is not None:
            frames = jnp.where(jnp.asarray(mask, bool)[..., None], frames, 0)
            mask = mask[..., ::step]
        spare = [(0, 0)] * (frames.ndim - 2) + [(0, -frames.shape[-2] % step), (0, 0)]
        frames = jnp.pad(frames, spare)
        ids = jnp.zeros(frames[..., ::step, 0].shape, int)
        return Tokens.padded(config, ids, mask)._replace(frames=frames)

    @staticmethod
    def blank(config: Config, side: Side, rows: int, length: int) -> "Tokens":
        """Any input of that shape, for tracing."""
        if side == "encoder" and config.source_features:
            shape = (rows, length * config.frames_per_position, config.source_features)
            return Tokens.of_frames(config, jnp.zeros(shape))
        return Tokens.padded(config, jnp.zeros((rows, length), int))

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
    side = "decoder" if name == "target_ids" else config.sides[0]
    if key != name:
        check_vectors(array, config, key, has_positions=key != "encoder_outputs")
    elif side == "encoder" and config.source_features:
        check_frames(array, config, name)
        if mask is not None and mask.shape != array.shape[:-1]:
            raise JaxbartError(f"The mask must have shape {array.shape[:-1]}, not {mask.shape}.")
        return Tokens.of_frames(config, array, mask)
    else:
        check_ids(array, config, name, side)
    return Tokens.padded(config, array, mask, types)


def are_vectors(ids: Array) -> bool:
    return jnp.issubdtype(ids.dtype, jnp.floating)


def check_ids(ids: ArrayLike, config: Config, name: str, side: Side | None = None) -> None:
    """Check the length, and the values too unless they are being traced.

    Without a `side`, they are the input of the model's first stack.
    """
    positions = config.stack(side or config.sides[0]).max_positions
    array = ids if isinstance(ids, jax.core.Tracer) else np.asarray(ids)
    if array.ndim == 0 or array.shape[-1] == 0:
        raise JaxbartError(f"{name} is empty (shape {array.shape}); give at least one token id.")
    if array.dtype.kind not in "iu":
        raise JaxbartError(f"{name} must hold whole-number token ids, not {array.dtype}.")
    # `jax.export` may leave the length open.
    if isinstance(array.shape[-1], int) and array.shape[-1] > positions:
        raise JaxbartError(
            f"{name} has {array.shape[-1]:,} tokens, but the model has "
            f"{positions:,} positions; shorten it."
        )
    if isinstance(array, np.ndarray):
        outside = array[(array < 0) | (array >= config.vocab_size)]
        if outside.size:
            raise JaxbartError(
                f"{name} holds the id {outside[0]}, outside the model's vocabulary; "
                f"use ids from 0 to {config.vocab_size - 1}."
            )


def check_vectors(vectors: jax.Array, config: Config, name: str, *, has_positions: bool) -> None:
    """Check embeddings that stand in for ids, or hidden states."""
    shape, width = vectors.shape, config.first_stack.width
    if len(shape) < 2 or shape[-1] != width or not shape[-2]:
        raise JaxbartError(f"{name} must have shape (..., length, {width}), not {shape}.")
    if not jnp.issubdtype(vectors.dtype, jnp.floating):
        raise JaxbartError(f"{name} must hold floats, not {vectors.dtype}.")
    if has_positions and isinstance(shape[-2], int):
        check_ids(np.zeros(shape[-2], int), config, name)


def check_frames(frames: Any, config: Config, name: str) -> None:
    shape: tuple[int, ...] = getattr(frames, "shape", ())
    is_fit = len(shape) >= 2 and shape[-1] == config.source_features and shape[-2] != 0
    if not (is_fit and jnp.issubdtype(frames.dtype, jnp.floating)):
        raise JaxbartError(
            f"This model reads frames and not text, so {name} must be an array of floats "
            f"(..., frames, {config.source_features}); for speech, use transcribe or log_mel."
        )
    if isinstance(shape[-2], int) and shape[-2] > config.most_frames:
        raise JaxbartError(
            f"{name} has {shape[-2]:,} frames, and the model reads at most {config.most_frames:,}; "
            "shorten it."
        )
