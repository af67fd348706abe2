"""What `Model.generate` returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from jaxbart.decoding import Sequences
from jaxbart.errors import JaxbartError
from jaxbart.structured.stops import before_stop
from jaxbart.tokenize.tokenizer import Tokenizer

FinishReason = Literal["eos", "stop", "length"]


class Link(NamedTuple):
    """A word of the output and the source word that it comes from, each as `text[start:end]`."""

    source: tuple[int, int]
    output: tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class Result:
    """One generated sequence.

    Attributes:
        text: decoded without the prefix, or any special token but the unknown one (`<unk>`).
            Empty if the model has no tokenizer.
        tokens: the generated ids, without the start token, a `decoder_prefix` or a prompt.
        log_probs: the model's own log-probability of each token, before any penalty, forcing
            or temperature.
        finish_reason: "length" if the maximum length ended it, also by forcing an EOS, and
            "stop" if a stop string did. That string is in `tokens`, and not in `text`.
        alternatives: the further results of `num_return_sequences`; beams come best first.
        parts: for an input that was read in parts, the result of each.
        alignment: with `align=True`, a link for each word of `text`.
        untranslated: the sentences that a translation has in their source language.

    Examples:
        >>> [result] = jaxbart.from_config(tiny).generate([[5, 6, 7]], max_new_tokens=4)
        >>> len(result.tokens), result.score == sum(result.log_probs)
        (4, True)
    """

    text: str
    tokens: list[int]
    log_probs: list[float]
    finish_reason: FinishReason
    alternatives: tuple["Result", ...] = ()
    parts: tuple["Result", ...] = ()
    alignment: tuple[Link, ...] = ()
    untranslated: tuple[str, ...] = ()

    @property
    def score(self) -> float:
        """The summed log-probability of the tokens."""
        return sum(self.log_probs)


def read_result(
    sequences: Sequences, tokenizer: Tokenizer | None, forced_end: int | None
) -> Result:
    """One input's result. `forced_end` is the length at which EOS is the only choice."""
    results = []
    for tokens, length, log_probs, ended in zip(*(x.tolist() for x in sequences), strict=True):
        if length:
            result = Result(
                text=tokenizer.decode(tokens[:length]) if tokenizer else "",
                tokens=tokens[:length],
                log_probs=log_probs[:length],
                finish_reason="eos" if ended and length != forced_end else "length",
            )
            results.append(result)
    if not results:
        raise JaxbartError(
            "Decoding reached a step at which every token was banned or NaN; relax "
            "suppress_tokens, bad_words_ids, the n-gram limits, the minimum length or "
            "logits_processor, which may also rule out required_phrases, choices or a pattern."
        )
    return replace(results[0], alternatives=tuple(results[1:]))


def with_texts_of_choices(result: Result, texts: Mapping[tuple[int, ...], str]) -> Result:
    """Give each choice as the caller wrote it: decoding may change spaces or lose characters."""
    ids = tuple(result.tokens[:-1])
    others = tuple(with_texts_of_choices(other, texts) for other in result.alternatives)
    text = texts[ids] if ids in texts else texts[ids[1:]]  # The second follows a forced BOS.
    return replace(result, text=text, alternatives=others)


def cut_at_stops(result: Result, stops: Sequence[str]) -> Result:
    text = before_stop(result.text, stops)
    reason = result.finish_reason if text == result.text else "stop"
    others = tuple(cut_at_stops(other, stops) for other in result.alternatives)
    return replace(result, text=text, finish_reason=reason, alternatives=others)


def join_results(parts: Sequence[Result]) -> Result:
    """One after the other. The nth alternative is made of each part's nth."""
    others = zip(*(part.alternatives for part in parts), strict=False)
    reasons = {part.finish_reason for part in parts}
    return Result(
        text=" ".join(filter(None, (part.text.strip() for part in parts))),
        tokens=[token for part in parts for token in part.tokens],
        log_probs=[log_prob for part in parts for log_prob in part.log_probs],
        finish_reason="length" if "length" in reasons else "stop" if "stop" in reasons else "eos",
        alternatives=tuple(map(join_results, others)),
        parts=tuple(parts),
    )
