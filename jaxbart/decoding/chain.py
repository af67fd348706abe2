"""Which logits processors the options call for, and in which order."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxbart.decoding.automaton import Automaton
from jaxbart.decoding.options import Bound, Options, as_ids
from jaxbart.decoding.processors import (
    NO_TOKEN,
    BanUntil,
    BanWords,
    BiasWords,
    BlockNgrams,
    ForceAt,
    KeepAtLeast,
    MinP,
    PenalizeRepeats,
    Processor,
    Renormalize,
    Temperature,
    TopK,
    TopP,
    Typical,
)
from jaxbart.decoding.stateful import (
    KeepsState,
    KeepToChoices,
    KeepToPattern,
    StatefulProcessor,
    WatchForStops,
)


def processors_for(options: Options) -> tuple[Processor | KeepsState, ...]:
    """The processors that `options` call for, in the order that `transformers` applies them.

    The common ones with a number are there even if it changes nothing, so that one program serves
    all requests.
    """
    eos, forced_eos = as_ids(options.eos_token_id), as_ids(options.forced_eos_token_id)
    words = [word for word in options.bad_words_ids if not (len(word) == 1 and word[0] in eos)]
    eos_ids, first_token = np.array(eos, np.int32), as_ids(options.forced_bos_token_id)
    own_size, source_size = options.no_repeat_ngram_size, options.encoder_no_repeat_ngram_size
    last_place = options.upper_bound._replace(tokens=options.upper_bound.tokens - 1)
    biased, biases = ([pair[i] for pair in options.sequence_bias] for i in (0, 1))
    candidates: list[tuple[object, Any]] = [
        (biased, BiasWords(_align_right(biased), np.array(biases, np.float32))),
        (True, PenalizeRepeats(float(options.repetition_penalty))),
        (own_size, BlockNgrams(own_size, of_source=False)),
        (source_size, BlockNgrams(source_size, of_source=True)),
        (words, BanWords(_align_right(words))),
        (eos, BanUntil(eos_ids, options.lower_bound)),
        (options.trie, _keep_to_choices(options)),
        (
            options.pattern,
            options.pattern and KeepToPattern(*_fields(options.pattern), eos_ids=eos_ids),
        ),
        # A choice's text is known only at its end, and is cut then.
        (options.stop and not options.trie, options.stop and WatchForStops(*_fields(options.stop))),
        (first_token, ForceAt(np.array(first_token, np.int32), 1)),
        (forced_eos, ForceAt(np.array(forced_eos, np.int32), last_place)),
        (options.suppress_tokens, BanWords(_align_right([[x] for x in options.suppress_tokens]))),
        *((True, _as_pytree(function)) for function in options.logits_processor),
        *((True, processor) for processor in _sampling_filters(options)),
        (options.renormalize_logits, Renormalize()),
    ]
    return tuple(processor for wanted, processor in candidates if wanted)


def _keep_to_choices(options: Options) -> KeepToChoices | None:
    if (trie := options.trie) is None:
        return None
    eos, prompt = np.array(as_ids(options.eos_token_id), np.int32), Bound(0, after_prompt=True)
    forces_bos = options.forced_bos_token_id is not None
    return KeepToChoices(trie.tokens, trie.first_child, eos, prompt, forces_bos, trie.most_children)


def _fields(automaton: Automaton) -> tuple[np.ndarray, np.ndarray, int, int]:
    return automaton.table, automaton.column_of, automaton.columns, automaton.table.size


def _sampling_filters(options: Options) -> list[Processor]:
    if not options.do_sample:
        return []
    fewest = 1 if options.num_beams == 1 else max(2, 1 + len(as_ids(options.eos_token_id)))
    by_mass: list[Processor] = [TopP(float(options.top_p)), MinP(float(options.min_p))]
    return [
        Temperature(1.0 * options.temperature, may_shift=options.num_beams == 1),
        TopK(options.top_k and max(options.top_k, fewest)),
        *(KeepAtLeast(x, fewest) if fewest > 1 else x for x in by_mass),
        *([Typical(float(options.typical_p), fewest)] if options.typical_p < 1 else []),
    ]


def _align_right(words: Sequence[Any]) -> np.ndarray:
    width = max(map(len, words), default=0)
    return np.array([[NO_TOKEN] * (width - len(word)) + list(word) for word in words], np.int32)


def _as_pytree(function: Any) -> Any:
    if isinstance(function, StatefulProcessor):
        process, update = _as_pytree(function.process), _as_pytree(function.update)
        return replace(function, process=process, update=update)
    return jax.tree_util.Partial(function) if jax.tree_util.all_leaves([function]) else function
