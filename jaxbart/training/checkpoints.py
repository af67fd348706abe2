"""Training checkpoints through Orbax: weights, optimiser, key and the position in the data."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from orbax.checkpoint import checkpoint_managers as policies

from jaxbart.errors import JaxbartError
from jaxbart.storage import VERSION_KEY, cannot_write, check_version
from jaxbart.training.steps import TrainState

FORMAT_VERSION = 1


class Checkpoints:
    """The latest `keep`, and the best. An older one goes only after a newer one is complete."""

    def __init__(self, folder: Path, keep: int, *, read_only: bool = False) -> None:
        self._folder = folder.absolute()  # Orbax refuses relative paths.
        best = policies.BestN(
            get_metric_fn=_valid_loss, reverse=True, n=1, keep_checkpoints_without_metrics=False
        )
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy([policies.LatestN(keep), best]),
            best_fn=_valid_loss,
            best_mode="min",
            enable_async_checkpointing=False,
            cleanup_tmp_directories=not read_only,
            create=not read_only,
        )
        with _quietly():
            self._manager = ocp.CheckpointManager(self._folder, options=options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._manager.close()

    @property
    def steps(self) -> list[int]:
        return sorted(self._manager.all_steps())

    @property
    def best_step(self) -> int | None:
        return self._manager.best_step()

    def save(self, state: TrainState, position: dict[str, Any], valid_loss: float | None) -> None:
        items = ocp.args.Composite(
            params=ocp.args.StandardSave(state.params),
            optimizer=ocp.args.StandardSave(_optimizer_item(state)),
            progress=ocp.args.JsonSave({VERSION_KEY: FORMAT_VERSION, "data": position}),
        )
        metrics = None if valid_loss is None else {"valid_loss": valid_loss}
        try:
            with _quietly(), _abandoned_writes_muted(self._folder):
                self._manager.save(int(state.step), args=items, metrics=metrics, force=True)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise cannot_write(self._folder / str(int(state.step)), error) from None

    def restore(self, step: int, like: TrainState) -> tuple[TrainState, dict[str, Any]]:
        """The state, sharded as `like` is, whatever it was saved with; and the data's position."""
        position = self._progress(step)["data"]
        params = self._read(step, "params", ocp.args.StandardRestore(like.params))
        moments = jax.tree.map(_abstract, _optimizer_item(like))
        stored = self._read(step, "optimizer", ocp.args.StandardRestore(moments))
        count, key = stored.pop("step"), jax.random.wrap_key_data(stored.pop("key"))
        optimizer_state = optax.tree.set(like.optimizer_state, count=count, **stored)
        # The step donates its buffers, so no two leaves may share one.
        optimizer_state = jax.tree.map(lambda x: x.copy() if x is count else x, optimizer_state)
        return TrainState(count, params, optimizer_state, key), position

    def restore_params(self, step: int, like: Any) -> Any:
        """Only the weights, whole and in this process's memory."""
        self._progress(step)
        as_numpy = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), like)
        return self._read(step, "params", ocp.args.StandardRestore(as_numpy))

    def _progress(self, step: int) -> dict[str, Any]:
        progress = self._read(step, "progress", ocp.args.JsonRestore())
        check_version(progress, FORMAT_VERSION, self._folder / str(step))
        return progress

    def _read(self, step: int, item: str, how: Any) -> Any:
        try:
            with _quietly():
                return self._manager.restore(step, args=ocp.args.Composite(**{item: how}))[item]
        except Exception as error:  # Orbax and TensorStore raise many kinds, and a bare Exception.
            cause = str(error).strip().partition("\n")[0][:200]
            raise JaxbartError(
                f"The checkpoint {self._folder / str(step)} is damaged ({cause}); delete that "
                "folder to go on from the one before."
            ) from None


def _optimizer_item(state: TrainState) -> dict[str, Any]:
    """Under names of our own, so that a change in Optax's state cannot make it unreadable."""
    moments = {name: optax.tree.get(state.optimizer_state, name) for name in ("mu", "nu")}
    return moments | {"step": state.step, "key": jax.random.key_data(state.key)}


def _abstract(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)


def _valid_loss(metrics: dict[str, float]) -> float:
    return metrics["valid_loss"]


@contextmanager
def _abandoned_writes_muted(folder: Path) -> Iterator[None]:
    """When one write fails, each of the others prints a traceback, whenever it ends.

    So after a failure the filters stay.
    """
    report, logger = sys.unraisablehook, logging.getLogger("asyncio")

    def report_others(fault: Any) -> None:
        if str(fault.exc_value) != "Event loop is closed":
            report(fault)

    def is_unrelated(record: logging.LogRecord) -> bool:
        return folder.name not in str(record.exc_info)

    sys.unraisablehook = report_others
    logger.addFilter(is_unrelated)
    yield
    sys.unraisablehook = report
    logger.removeFilter(is_unrelated)


@contextmanager
def _quietly() -> Iterator[None]:
    """Orbax logs routine events as warnings, and the traceback of each error that it raises."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("absl", "asyncio"))}
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
