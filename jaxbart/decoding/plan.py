"""Options in the form that compiled code takes: shapes static, numbers traced."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Int

from jaxbart.decoding.chain import processors_for
from jaxbart.decoding.options import Bound, Options, as_ids
from jaxbart.decoding.phrases import Phrases
from jaxbart.decoding.processors import NO_TOKEN, Processor, pytree, static
from jaxbart.decoding.stateful import KeepsState

_CAPACITY_STEP = 32


@pytree
class Plan:
    """For one input. In a batch each input has its own, so every number gains a first axis."""

    prompt: Int[np.ndarray | Array, " prompt"]  # Padded with NO_TOKEN.
    eos_ids: Int[np.ndarray, " id"]
    pad_id: int
    max_length: Any  # A `Bound`, until `resolve_bounds` has an input's prompt.
    give_up_at: Any  # Another `Bound`. A search that is still going at this length has no result.
    processors: tuple[Processor | KeepsState, ...]
    # A finished beam's score is divided by ((offset + length) / (offset + 1)) ** exponent.
    length_offset: float
    length_exponent: float
    diversity_penalty: float | None
    phrases: Phrases | None

    beams: int = static()
    groups: int = static()
    returned: int = static()
    closing_tokens: int = static()  # The last position is kept for an EOS, if there is one.
    capacity: int = static()  # `max_length` rounded up, so that similar lengths share a program.
    depth: int = static()  # Rows per beam in one step: its newest token, then drafts.
    is_beam_search: bool = static()
    do_sample: bool = static()
    early_stopping: bool | str = static()

    @property
    def stateful(self) -> list[KeepsState]:
        return [x for x in self.processors if isinstance(x, KeepsState)]

    @property
    def max_prompt_length(self) -> int:
        return self.prompt.shape[-1]

    @property
    def max_output_length(self) -> int:
        return self.capacity - self.max_prompt_length

    @property
    def slots(self) -> int:
        """The size of the cache: the prompt once, then a slot per beam for each position."""
        prompt = self.max_prompt_length
        return prompt - 1 + (self.capacity - prompt + self.depth) * self.beams


def make_plan(
    options: Options,
    draft_length: int = 0,
    *,
    prompt: Sequence[int] | None = None,
    max_prompt_length: int = 0,
    max_output_length: int = 0,
    give_up_after: int | None = None,
) -> Plan:
    """`prompt` replaces that of the options. Plans of the same lengths can share a batch.

    With `give_up_after`, the cache holds only that many new tokens, whatever the options allow.
    """
    alpha, prompt = options.length_alpha, options.prompt if prompt is None else prompt
    padded = max(max_prompt_length, len(prompt))
    new_tokens = give_up_after or options.longest - len(options.prompt)
    longest = padded + max(max_output_length, new_tokens)
    return Plan(
        prompt=np.array([*prompt, *[NO_TOKEN] * (padded - len(prompt))], np.int32),
        eos_ids=np.array(as_ids(options.eos_token_id), np.int32),
        pad_id=int(options.pad_token_id),
        max_length=options.upper_bound,
        give_up_at=Bound(new_tokens, after_prompt=True),
        processors=processors_for(options),
        length_offset=0.0 if alpha is None else 5.0,
        length_exponent=float(options.length_penalty if alpha is None else alpha),
        diversity_penalty=float(options.diversity_penalty) or None,
        phrases=Phrases.of(options) if options.required_phrases else None,
        beams=options.beams,
        groups=options.num_beam_groups,
        closing_tokens=int(bool(options.eos_token_id or options.forced_eos_token_id)),
        returned=options.num_return_sequences,
        capacity=-(-longest // _CAPACITY_STEP) * _CAPACITY_STEP,
        depth=1 + draft_length,
        is_beam_search=options.num_beams > 1,
        do_sample=options.do_sample,
        early_stopping=options.early_stopping if options.num_beams > 1 else False,
    )
