"""What a run records as it goes: metrics.jsonl, TensorBoard events and a plot of the loss."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from matplotlib.figure import Figure
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from jaxbart.storage import cannot_write, whole_or_absent
from jaxbart.training.history import Metrics, read_metrics


class Logs:
    def __init__(self, folder: Path, last_step: int) -> None:
        """Go on after `last_step`. Later lines are of steps that will now be run again."""
        self._folder, self._path = folder, folder / "metrics.jsonl"
        with whole_or_absent(self._path) as partial, open(partial, "w") as file:
            for metrics in read_metrics(folder):
                if metrics["step"] <= last_step:
                    print(json.dumps(metrics), file=file)
        (folder / "tensorboard").mkdir(exist_ok=True)
        # Not `SummaryWriter`, whose thread would report a full disk with a traceback.
        self._events = EventsWriter(str(folder / "tensorboard" / "events"))
        self._events.write_event(Event(step=last_step + 1, session_log=SessionLog(status="START")))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # `write` has reported it.
            self._events.close()

    def write(self, metrics: Metrics) -> None:
        figures = {name: x for name, x in metrics.items() if isinstance(x, float)}
        values = [Summary.Value(tag=name, simple_value=x) for name, x in figures.items()]
        try:
            with open(self._path, "a") as file:
                print(json.dumps(metrics), file=file)
            event = Event(
                wall_time=time.time(), step=metrics["step"], summary=Summary(value=values)
            )
            self._events.write_event(event)
            self._events.flush()
        except OSError as error:
            raise cannot_write(self._path, error) from None

    def plot(self) -> None:
        curves: dict[str, list[tuple[int, float]]] = {"loss": [], "valid_loss": []}
        for metrics in read_metrics(self._folder):
            for name in curves.keys() & metrics.keys():
                curves[name].append((metrics["step"], metrics[name]))
        figure = Figure(figsize=(6, 3.4), layout="constrained")
        axes = figure.subplots()
        axes.plot(*zip(*curves["loss"], strict=True), linewidth=0.6, label="training")
        if curves["valid_loss"]:
            axes.plot(*zip(*curves["valid_loss"], strict=True), "o-", label="validation")
        axes.set(xlabel="step", ylabel="loss")
        axes.legend()
        with whole_or_absent(self._folder / "loss.png") as partial:
            figure.savefig(partial, format="png", dpi=90)
