"""How work is best cut up for each kind of device."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from jaxbart.host import cpu_features


@dataclass(frozen=True, kw_only=True)
class Profile:
    """The sizes of the engine's batches and rounds.

    Attributes:
        batch_size: how many inputs decode at once, unless the caller says.
        fewest_slots: a batch of several inputs has at least this many slots, so that the usual
            batch sizes share one program.
        group_sizes: how many inputs may be encoded or prefilled together, largest first.
        rows_per_round: a round takes about this many rows through the model, and then the host
            looks for results, newcomers and cancellations.
        most_passes: the most passes in a round.
        branches_are_cheap: whether a program can test a condition without waiting for the host.
        keeps_idle_batch: whether to keep the last batch's caches for the next call.
        free_rows: by the weights' type, the rows that a pass can take while it is still limited
            by reading the weights. Drafts fill them.
    """

    batch_size: int
    fewest_slots: int = 8
    group_sizes: tuple[int, ...]
    rows_per_round: int
    most_passes: int
    branches_are_cheap: bool
    keeps_idle_batch: bool
    free_rows: Mapping[str, int] = field(default_factory=dict)


_HAS_VNNI = bool({"avx512_vnni", "avx_vnni"} & cpu_features())

CPU = Profile(
    batch_size=8,
    group_sizes=(1,),
    rows_per_round=128,
    most_passes=16,
    branches_are_cheap=True,
    keeps_idle_batch=True,  # glibc seldom reuses freed caches, so new ones would pile up.
    free_rows={"float32": 8, "float16": 6, "bfloat16": 6, "int8": 8 if _HAS_VNNI else 4},
)
ACCELERATOR = Profile(
    batch_size=64,
    group_sizes=(16, 4, 1),
    rows_per_round=2**16,
    most_passes=8,
    branches_are_cheap=False,
    keeps_idle_batch=False,
)


def profile_for(platform: str) -> Profile:
    return CPU if platform == "cpu" else ACCELERATOR
