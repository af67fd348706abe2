"""The keys and values of recent prompts, so that a conversation is read only once.

What a reply's own tokens left in the cache is not kept. A decoding step sums in another order than
a prompt's pass, and a result must not depend on what was asked before.
"""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbart.config import PROMPT_CACHE_MB
from jaxbart.errors import require_integer

SHORTEST_KEPT = 128  # In tokens. A shorter prompt is read about as quickly as it is copied.


class _Prompt(NamedTuple):
    ids: np.ndarray
    entries: Any  # NumPy arrays `[..., token, width]`.
    size: int

    def tokens_shared_with(self, ids: np.ndarray) -> int:
        count = min(len(ids), len(self.ids))
        return int(np.append(self.ids[:count] == ids[:count], False).argmin())


class PromptCache:
    """For one model's weights. It is in the host's memory, and any thread may use it."""

    def __init__(self, megabytes: int = PROMPT_CACHE_MB) -> None:
        self._lock = threading.Lock()
        self.limit_to(megabytes)

    def limit_to(self, megabytes: int) -> None:
        """Begin again, with no prompt."""
        require_integer("prompt_cache_mb", megabytes, 0, 2**24)
        self.megabytes = megabytes
        self._prompts: list[_Prompt] = []  # The least recently used is first.

    def find(self, ids: Sequence[int]) -> tuple[int, Any]:
        """How many of the first tokens are known, and entries that begin with theirs."""
        wanted = np.asarray(ids)
        with self._lock:
            shared = [prompt.tokens_shared_with(wanted) for prompt in self._prompts]
            if (known := max(shared, default=0)) < SHORTEST_KEPT:
                return 0, None
            self._prompts.append(self._prompts.pop(shared.index(known)))
            return known, self._prompts[-1].entries

    def keep(self, ids: Sequence[int], entries: Any) -> None:
        """Copy as much of a prompt as the limit allows, in place of any that it extends."""
        arrays, limit = jax.tree.leaves(entries), self.megabytes * 10**6
        per_token = sum(array.nbytes // array.shape[-2] for array in arrays)
        kept = np.asarray(ids)[: limit // per_token]
        if len(kept) < SHORTEST_KEPT or self.find(kept.tolist())[0] == len(kept):
            return
        copies = jax.tree.map(lambda x: np.asarray(x)[..., : len(kept), :].copy(), entries)
        with self._lock:
            others = [x for x in self._prompts if x.tokens_shared_with(kept) < len(x.ids)]
            self._prompts = [*others, _Prompt(kept, copies, per_token * len(kept))]
            while sum(prompt.size for prompt in self._prompts) > limit:
                del self._prompts[0]
