"""How work is best cut up for each kind of device."""

from dataclasses import dataclass, replace

import jax

from jaxbart.backends.cpu import has_kernels
from jaxbart.host import cpu_features, usable_cores

TOKENS_FOR_ONE_CORE = 512  # With this many, a CPU's matrix multiplications are at full speed.


@dataclass(frozen=True, kw_only=True)
class Profile:
    """The sizes of the engine's batches and rounds.

    Attributes:
        batch_size: the most inputs that decode at once, unless the caller says.
        most_rows, cache_bytes: a batch of the default size is halved, down to `fewest_slots`,
            until it has at most this many beams for each core, and caches of at most this size.
        fewest_slots: a batch of several inputs has at least this many slots, so that the usual
            batch sizes share one program.
        group_sizes: how many rows of tokens may be encoded or prefilled together, largest first.
            With none, each batch has one size, to which its groups are padded.
        tokens_per_row: a forward pass over longer rows than this takes fewer of them.
        prompt_chunk: a longer prompt is read this many tokens at a time.
        rows_per_round: a round takes about this many rows through the model for each result that
            it waits for. Then the host looks for results, newcomers and cancellations.
        most_steps: the most decoding steps in a round.
        branches_are_cheap: whether a program can test a condition without waiting for the host.
        keeps_idle_batch: whether to keep the last batch's caches for the next call.
        skips_padding: whether inactive rows and masked keys cost nothing in a decoding step.
        skips_long_padding: the same, for matrix multiplications of many rows.
        free_rows: the rows that a step can take while it is still limited by reading the weights.
            Drafts fill them.
        cores: how many can be divided among batches that run side by side; see `engine/lanes.py`.
    """

    batch_size: int
    most_rows: int
    cache_bytes: int
    fewest_slots: int = 8
    group_sizes: tuple[int, ...]
    tokens_per_row: int
    prompt_chunk: int
    rows_per_round: int
    most_steps: int
    branches_are_cheap: bool
    keeps_idle_batch: bool
    skips_padding: bool = False
    skips_long_padding: bool = False
    free_rows: int = 0
    cores: int = 1

    @property
    def default_batches(self) -> int:
        """How many batches of the default size keep the device busy. The sizes suit two cores."""
        return max(self.cores // 2, 1)


CPU = Profile(
    batch_size=64,
    most_rows=128,
    cache_bytes=300_000_000,
    group_sizes=(),
    tokens_per_row=64,
    prompt_chunk=256,
    rows_per_round=128,
    most_steps=16,
    branches_are_cheap=True,
    keeps_idle_batch=True,  # glibc seldom reuses freed caches, so new ones would pile up.
)
ACCELERATOR = Profile(
    batch_size=64,
    most_rows=1024,
    cache_bytes=2**34,
    group_sizes=(16, 4, 1),
    tokens_per_row=256,
    prompt_chunk=1024,
    rows_per_round=2**16,
    most_steps=8,
    branches_are_cheap=False,
    keeps_idle_batch=False,
)


def profile_for(platform: str, weight_type: str = "float32", shards: int = 1) -> Profile:
    """For weights that are stored as `weight_type`, and divided among that many devices."""
    if platform != "cpu":
        return replace(ACCELERATOR, skips_padding=weight_type in ("bfloat16", "int8"))
    features, uses_kernels = cpu_features(), shards == 1 and has_kernels()
    has_vnni = bool({"avx512_vnni", "avx_vnni"} & features)
    return replace(
        CPU,
        skips_padding=uses_kernels,
        skips_long_padding=uses_kernels,
        cores=usable_cores() if uses_kernels and jax.local_device_count() == 1 else 1,
        free_rows={"float32": 8, "int8": 8 if has_vnni else 4}.get(weight_type, 6),
    )
