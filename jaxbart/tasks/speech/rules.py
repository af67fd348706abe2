"""A logits processor that keeps Whisper's output to its format (Radford et al. 2022, figure 1).

    language, task, then <time> text <time> for each segment; or "no timestamps", then text

The language is chosen inside the search, so that finding it takes no further pass of the encoder.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from jaxbart.decoding.processors import NO_TOKEN, History, Scores, pytree, static

LONGEST_OPENING = 3


@pytree
class SpeechRules:
    opening: Int[np.ndarray, " token"]  # As from `SpeechVocabulary.opening`, and then padding.
    opening_length: int
    has_times: bool
    not_first: Int[np.ndarray, " id"]  # What a text may not begin with.
    latest_first_time: int  # In ticks, as the next is.
    sound_until: int
    no_speech_limit: float  # If that token is likelier than this, it is the whole output.

    end: int = static()
    languages: range = static()
    no_speech: int = static()
    first_time: int = static()

    def __call__(self, scores: Scores, history: History) -> Scores:
        forced = self._forced(scores, history)
        return lax.cond(
            forced == NO_TOKEN,
            lambda: self._in_format(scores, history),
            lambda: jnp.where(
                jnp.arange(len(scores)) == forced, 0, jnp.full_like(scores, -jnp.inf)
            ),
        )

    def _forced(self, scores: Scores, history: History) -> Int[Array, ""]:
        step = history.length - 1
        token = jnp.asarray(self.opening)[jnp.minimum(step, LONGEST_OPENING - 1)]
        if self.languages:
            likeliest = scores[self.languages.start : self.languages.stop].argmax()
            token = jnp.where(token == NO_TOKEN, self.languages.start + likeliest, token)
        token = jnp.where(step < self.opening_length, token, NO_TOKEN)
        no_speech = lax.cond(
            step == 0, lambda: jax.nn.softmax(scores)[self.no_speech], lambda: jnp.float32(0)
        )
        token = jnp.where(no_speech > self.no_speech_limit, self.no_speech, token)
        return jnp.where(history.last(1)[0] == self.no_speech, self.end, token)

    def _in_format(self, scores: Scores, history: History) -> Scores:
        written = history.length - 1 - self.opening_length
        is_first, ticks = written == 0, jnp.arange(len(scores) - self.first_time)
        scores = scores.at[self.not_first].add(jnp.where(is_first, -jnp.inf, 0))
        text, end, times = scores[: self.end], scores[self.end], scores[self.first_time :]

        was_time, is_time = history.last(2) >= self.first_time
        has_opened = is_time & (was_time | (written == 1))
        has_closed = is_time & ~has_opened
        now = history.tokens.max() - self.first_time
        # A segment may begin where the last one ended, but has a length.
        may_come = (ticks >= now + ~has_closed) & (~is_first | (ticks <= self.latest_first_time))
        times = jnp.where(self.has_times & ~has_opened & may_come, times, -jnp.inf)

        # The model often leaves a window's last segment for the next window, which lacks it.
        end = jnp.where(has_opened & (now < self.sound_until), -jnp.inf, end)
        best_text = jnp.where(has_closed, -jnp.inf, text.max())
        is_time_due = jax.nn.logsumexp(times) > jnp.maximum(best_text, end)
        is_time_due |= self.has_times & is_first
        text = jnp.where(is_time_due | has_closed, -jnp.inf, text)
        controls = jnp.full(self.first_time - self.end, -jnp.inf)
        controls = controls.at[0].set(jnp.where(is_time_due, -jnp.inf, end))
        return jnp.concatenate([text, controls, times])
