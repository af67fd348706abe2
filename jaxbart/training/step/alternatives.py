"""Several targets for one source, which is read only once: by the encoder, or as a prompt."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxbart.functional.dropout import split_key
from jaxbart.functional.masks import Mask
from jaxbart.layers.cache import Cache
from jaxbart.layers.context import Context
from jaxbart.layers.replaced import holds_replaced
from jaxbart.layers.tokens import Tokens
from jaxbart.layers.transformer import Transformer


def final_states(
    model: Transformer, source: Tokens, targets: Tokens, context: Context
) -> Float[Array, "rows length count model"]:
    """For ids `[rows, length, count]`. After a prompt, each begins with its last token."""
    rows, length, count = targets.ids.shape
    reading, writing = (replace(context, dropout_key=x) for x in split_key(context.dropout_key, 2))

    def repeated[Tree](tree: Tree) -> Tree:
        return jax.tree.map(lambda x: jnp.repeat(x, count, 0), tree)

    ids = targets.ids.swapaxes(1, 2).reshape(-1, length)
    target = repeated(targets._replace(ids=None))._replace(ids=ids)  # type: ignore[arg-type]
    if model.config.has_encoder:
        encoded = source._replace(ids=model.final_states(source, None, reading))
        hidden = model.final_states(repeated(encoded), target, writing, is_encoded=True)
    else:
        prompt, target = _in_sequence(repeated(source), target)
        if type(model) is Transformer and not holds_replaced(model):
            stored = repeated(_keys_and_values(model, source, reading))
            hidden = _after_stored(model, prompt, stored, target, writing)
        else:  # A user's layers may not know of a cache.
            hidden = _after_own_copy(model, prompt, target, writing)
    return hidden.reshape(rows, count, length, -1).swapaxes(1, 2)


def _in_sequence(prompt: Tokens, target: Tokens) -> tuple[Tokens, Tokens]:
    """The prompts without their last tokens, and the targets at the positions that follow."""
    goes_on = jnp.pad(prompt.positions[:, 1:] > 0, ((0, 0), (0, 1)))
    prompt = prompt._replace(examples=prompt.examples * goes_on)
    before = target.sees(prompt).dense(target.ids.shape[1], prompt.ids.shape[1]).sum(-1)
    return prompt, target._replace(positions=target.positions + before)


def _keys_and_values(model: Transformer, prompt: Tokens, context: Context) -> dict[str, Array]:
    cache = Cache(positions=prompt.positions, key_positions=prompt.positions)
    model.final_states(None, prompt, replace(context, cache=cache))
    return cache.entries


def _after_stored(
    model: Transformer, prompt: Tokens, stored: dict[str, Array], target: Tokens, context: Context
) -> Array:
    keys = _joined(prompt, target)
    visible = target.sees(keys).dense(target.ids.shape[1], keys.ids.shape[1])
    visible &= keys.positions[:, None] <= target.positions[..., None]
    cache = Cache(positions=target.positions, key_positions=keys.positions, entries=stored)
    context = replace(context, cache=cache, mask=Mask(allowed=visible), token_mask=target.present)
    return model.run_stack("decoder", target.ids, context=context)


def _after_own_copy(model: Transformer, prompt: Tokens, target: Tokens, context: Context) -> Array:
    tokens = _joined(prompt, target)
    # Each example's tokens side by side, and the padding last.
    order = jnp.argsort(jnp.where(tokens.present, tokens.examples, tokens.ids.shape[1] + 1))
    ordered = jax.tree.map(lambda x: jnp.take_along_axis(x, order, 1), tokens)
    places = jnp.argsort(order)[:, prompt.ids.shape[1] :, None]
    return jnp.take_along_axis(model.final_states(None, ordered, context), places, 1)


def _joined(first: Tokens, second: Tokens) -> Tokens:
    return jax.tree.map(lambda *x: jnp.concatenate(x, 1), first, second)
