"""Options in the form that compiled code takes: shapes static, numbers traced."""

import numpy as np
from jaxtyping import Int

from jaxbart.decoding.options import Options, as_ids
from jaxbart.decoding.processors import Processor, processors_for, pytree, static

_CAPACITY_STEP = 32


@pytree
class Plan:
    prompt: Int[np.ndarray, " prompt"]
    eos_ids: Int[np.ndarray, " id"]
    pad_id: int
    max_length: int
    processors: tuple[Processor, ...]
    # A finished beam's score is divided by ((offset + length) / (offset + 1)) ** exponent.
    length_offset: float
    length_exponent: float

    lanes: int = static()
    returned: int = static()
    capacity: int = static()  # `max_length` rounded up, so that similar lengths share a program.
    depth: int = static()  # Rows per lane in one pass: its newest token, then drafts.
    is_beam_search: bool = static()
    do_sample: bool = static()
    early_stopping: bool | str = static()

    @property
    def slots(self) -> int:
        """The size of the cache: the prompt once, then a slot per lane for each position."""
        prompt = len(self.prompt)
        return prompt - 1 + (self.capacity - prompt + self.depth) * self.lanes


def make_plan(options: Options, draft_length: int = 0) -> Plan:
    alpha = options.length_alpha
    return Plan(
        prompt=np.array(options.prompt, np.int32),
        eos_ids=np.array(as_ids(options.eos_token_id), np.int32),
        pad_id=options.pad_token_id,
        max_length=options.longest,
        processors=processors_for(options),
        length_offset=0.0 if alpha is None else 5.0,
        length_exponent=float(options.length_penalty if alpha is None else alpha),
        lanes=options.lanes,
        returned=options.num_return_sequences,
        capacity=-(-options.longest // _CAPACITY_STEP) * _CAPACITY_STEP,
        depth=1 + draft_length,
        is_beam_search=options.num_beams > 1,
        do_sample=options.do_sample,
        early_stopping=options.early_stopping if options.num_beams > 1 else False,
    )
