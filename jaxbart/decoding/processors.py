"""Logits processors: pure functions `(scores, history) -> scores` for one sequence.

Those here are pytrees, so their numbers are traced and changing one compiles nothing.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxbart.decoding.cutoff import keep_best
from jaxbart.decoding.options import Bound

NO_TOKEN = -1
Scores = Float[Array, " vocab"]


class History(NamedTuple):
    """What a logits processor is told about one sequence. Arrays hold -1 where there is no token.

    Attributes:
        tokens: the sequence so far, from its start token.
        length: the number of tokens so far.
        source: the input's token ids.
        input_index: the input's index among those of its call.

    Examples:
        >>> history = History(jnp.array([0, 5, 6, -1]), jnp.array(3), source=jnp.array([7]))
        >>> history.last(2).tolist()
        [5, 6]
    """

    tokens: Int[Array, " capacity"]
    length: Int[Array, ""]
    source: Int[Array, " source"]
    input_index: Int[Array, ""] | int = 0

    def last(self, count: int) -> Int[Array, " count"]:
        """The latest tokens, oldest first, with -1 before the start.

        Args:
            count: how many.
        """
        places = self.length - count + jnp.arange(count)
        return jnp.where(places >= 0, self.tokens[places], NO_TOKEN)


Processor = Callable[[Scores, History], Scores]


@dataclass_transform(frozen_default=True)
def pytree[T](cls: type[T]) -> type[T]:
    return jax.tree_util.register_dataclass(dataclass(frozen=True, eq=False)(cls))


def static() -> Any:
    return field(metadata={"static": True})


def _ban(scores: Scores, ids: Any, where: Bool[Array, "..."] | bool = True) -> Scores:
    return _change(scores, jnp.where(where, ids, NO_TOKEN), lambda x: jnp.full_like(x, -jnp.inf))


def _change(scores: Scores, ids: Int[Array, " id"], change: Callable[[Array], Array]) -> Scores:
    """Apply `change` once to the score of each of `ids`, which may repeat or be `NO_TOKEN`."""
    ids = jnp.where(ids >= 0, ids, len(scores))

    def in_place() -> Scores:
        return scores.at[ids].set(change(scores.at[ids].get(mode="clip")), mode="drop")

    def by_mask() -> Scores:
        return jnp.where(_are_among(ids, len(scores)), change(scores), scores)

    # XLA fuses a mask into whatever reads the scores, so an accelerator never stores a copy.
    return lax.platform_dependent(cpu=in_place, default=by_mask)


def _are_among(ids: Int[Array, " id"], size: int) -> Bool[Array, " size"]:
    """Whether each number below `size` is in `ids`, by way of a set that takes a bit for each."""
    numbers = jnp.arange(size, dtype=jnp.int32)
    if len(ids) <= 4:
        return functools.reduce(operator.or_, (numbers == x for x in ids), numbers < 0)
    ids = jnp.sort(jnp.int32(ids))
    bits = jnp.int32(jnp.diff(ids, prepend=-1) > 0) << ids % 32  # A repeated id adds nothing.
    words = jnp.zeros(size // 32 + 1, jnp.int32).at[ids // 32].add(bits, mode="drop")
    return (words[numbers // 32] >> numbers % 32) & 1 == 1


@pytree
class PenalizeRepeats:
    """Make every token of the history less likely (Keskar et al. 2019)."""

    penalty: float

    def __call__(self, scores: Scores, history: History) -> Scores:
        def penalize(x: Array) -> Array:
            return jnp.where(x < 0, x * self.penalty, x / self.penalty)

        return _change(scores, history.tokens, penalize)


@pytree
class BlockNgrams:
    """Ban a token that would complete an n-gram which the output, or the source, already has."""

    size: int = static()
    of_source: bool = static()

    def __call__(self, scores: Scores, history: History) -> Scores:
        text = history.source if self.of_source else history.tokens
        starts = jnp.arange(jax.core.max_dim(text.shape[0] - self.size + 1, 0))
        ngrams = text[starts[:, None] + jnp.arange(self.size)]
        beginnings = ngrams[:, :-1]
        matches = (beginnings == history.last(self.size - 1)) & (beginnings >= 0)
        return _ban(scores, ngrams[:, -1], matches.all(-1))


@pytree
class BanWords:
    """Ban the last token of each word whose other tokens were just generated."""

    words: Int[np.ndarray, "word token"]  # Padded on the left with NO_TOKEN.

    def __call__(self, scores: Scores, history: History) -> Scores:
        return _ban(scores, self.words[:, -1], _lack_one_token(self.words, history))


@pytree
class BiasWords:
    """Add a bias to the last token of each word whose other tokens were just generated."""

    words: Int[np.ndarray, "word token"]  # Padded on the left with NO_TOKEN.
    biases: Float[np.ndarray, " word"]

    def __call__(self, scores: Scores, history: History) -> Scores:
        applies = _lack_one_token(self.words, history)
        return scores.at[self.words[:, -1]].add(jnp.where(applies, self.biases, 0))


def _lack_one_token(words: Int[np.ndarray, "word token"], history: History) -> Bool[Array, " word"]:
    beginnings = words[:, :-1]
    return ((history.last(beginnings.shape[1]) == beginnings) | (beginnings == NO_TOKEN)).all(-1)


@pytree
class PenalizeChosen:
    """Subtract `penalty` from a token for each time that it is among `tokens`."""

    tokens: Int[Array, " token"]
    penalty: Any

    def __call__(self, scores: Scores, history: History) -> Scores:
        return scores.at[self.tokens].add(jnp.where(self.tokens >= 0, -self.penalty, 0))


@pytree
class BanUntil:
    """Ban `ids` while the sequence is shorter than `length`."""

    ids: Int[np.ndarray, " id"]
    length: Any

    def __call__(self, scores: Scores, history: History) -> Scores:
        return _ban(scores, self.ids, history.length < self.length)


@pytree
class ForceAt:
    """Allow only `ids` once the sequence is `length` long."""

    ids: Int[np.ndarray, " id"]
    length: Any

    def __call__(self, scores: Scores, history: History) -> Scores:
        def forced(scores: Scores) -> Scores:
            allowed = (jnp.arange(len(scores)) == self.ids[:, None]).any(0)
            return jnp.where(allowed, 0, jnp.full_like(scores, -jnp.inf))

        return _only_if(history.length == self.length, forced, scores)


def _only_if(applies: Any, change: Callable[[Scores], Scores], scores: Scores) -> Scores:
    """A branch, so that a setting that is off costs no pass over the vocabulary."""
    return lax.cond(applies, change, lambda scores: scores, scores)


@pytree
class Temperature:
    temperature: float
    # A shift keeps a tiny temperature from overflowing, but beams' scores must stay comparable.
    may_shift: bool = static()

    def __call__(self, scores: Scores, history: History) -> Scores:
        scores = scores - scores.max() if self.may_shift else scores
        return scores / jnp.maximum(self.temperature, 1e-30)


@pytree
class TopK:
    k: int

    def __call__(self, scores: Scores, history: History) -> Scores:
        ones = jnp.ones(len(scores), jnp.int32)
        return _only_if(self.k > 0, lambda scores: keep_best(scores, ones, self.k), scores)


@pytree
class TopP:
    """Nucleus sampling (Holtzman et al. 2019)."""

    p: float

    def __call__(self, scores: Scores, history: History) -> Scores:
        return _only_if(self.p < 1, lambda x: keep_best(x, jax.nn.softmax(x), self.p), scores)


@pytree
class MinP:
    """Keep tokens at least `p` times as likely as the best."""

    p: float

    def __call__(self, scores: Scores, history: History) -> Scores:
        return jnp.where(scores >= scores.max() + jnp.log(self.p), scores, -jnp.inf)


@pytree
class KeepAtLeast:
    """Apply a filter, but keep the `count` best tokens, so that a sampled beam can always go on."""

    filter: Processor
    count: int = static()

    def __call__(self, scores: Scores, history: History) -> Scores:
        cutoff = lax.top_k(scores, self.count)[0][-1]
        return jnp.where(scores >= cutoff, scores, self.filter(scores, history))


@pytree
class Typical:
    """Keep the tokens whose surprisal is closest to the entropy (Meister et al. 2023)."""

    p: float
    fewest: int = static()

    def __call__(self, scores: Scores, history: History) -> Scores:
        log_probs = jax.nn.log_softmax(scores)
        probabilities = jnp.exp(log_probs)
        entropy = -jnp.sum(probabilities * log_probs, where=probabilities > 0)
        typicality = -jnp.abs(log_probs + entropy)
        kept = keep_best(typicality, probabilities, self.p) > -jnp.inf
        if self.fewest > 1:
            kept |= typicality >= lax.top_k(typicality, self.fewest)[0][-1]
        return jnp.where(kept, scores, -jnp.inf)


@pytree
class Renormalize:
    def __call__(self, scores: Scores, history: History) -> Scores:
        return jax.nn.log_softmax(scores)


def resolve_bounds[Tree](tree: Tree, prompt_length: Array | int) -> Tree:
    """Replace each `Bound` by the length that it means for one input."""

    def is_bound(node: Any) -> bool:
        return isinstance(node, Bound)

    return jax.tree.map(
        lambda x: x.given(prompt_length) if is_bound(x) else x, tree, is_leaf=is_bound
    )
