"""Choose the task for a call to `generate`, `translate` or `stream`, or for each of its inputs."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from functools import partial
from typing import TYPE_CHECKING, Any

from jaxbart.errors import JaxbartError, blamed_on, is_list_of, require
from jaxbart.tasks.base.arguments import Long
from jaxbart.tasks.base.runtime import SUMMARIES, Runtime
from jaxbart.tasks.base.task import Task
from jaxbart.tasks.generating.results import Result
from jaxbart.tasks.generating.rounds import run_rounds
from jaxbart.tasks.generation import Generation, Streaming, TaskInRounds
from jaxbart.tasks.summarize import Summarizer, SummaryStream
from jaxbart.tasks.translating.direction import is_marian, task_pairs

# Translating and aligning are imported late, since their patterns are slow to compile.
if TYPE_CHECKING:
    from jaxbart.tasks.translate import TranslationStream

_FOR_THE_WHOLE_CALL = {"batch_size", "first_number", "per_input", "special_tokens"}
Item = tuple[TaskInRounds[Any], Any]  # An input's own task, and what that made of the input.
OwnSettings = Sequence[Mapping[str, Any]] | None


def generation_task(
    runtime: Runtime, *, per_input: OwnSettings = None, **settings: Any
) -> Task[Any, Result]:
    """Summaries are merged, and a translation in parts is made sentence by sentence."""
    make_task = partial(_generating, runtime, **settings)
    return make_task() if per_input is None else PerInput(make_task, per_input)


def translation_task(
    runtime: Runtime, *, per_input: OwnSettings = None, **settings: Any
) -> Task[Any, Result]:
    from jaxbart.tasks.translate import Translator

    make_task = partial(Translator, runtime, **settings)
    return make_task() if per_input is None else PerInput(make_task, per_input)


def _generating(
    runtime: Runtime,
    *,
    task: str | None = None,
    long: Long = "error",
    align: bool = False,
    **settings: Any,
) -> TaskInRounds[Any]:
    require(isinstance(align, bool), "align", align, "true or false")
    if long == "chunk" and translates(runtime, {"task": task, **settings}):
        from jaxbart.tasks.translate import Translator

        return Translator(runtime, task=task, align=align, **settings)
    kind = Summarizer if task == SUMMARIES else partial(Generation, task=task)
    made: TaskInRounds[Any] = kind(runtime, long=long, **settings)
    if align:
        from jaxbart.tasks.generating.alignment import Aligning

        return Aligning(runtime, made, settings.get("first_number", 0))
    return made


def streaming_task(
    runtime: Runtime, *, task: str | None = None, long: Long = "error", **settings: Any
) -> "Streaming | SummaryStream | TranslationStream":
    for name in settings.keys() & {"align", "per_input"}:
        raise JaxbartError(f"A stream gives only the text of one input; leave out {name}.")
    if task == SUMMARIES:
        return SummaryStream(runtime, long=long, **settings)
    if long == "chunk" and translates(runtime, {"task": task, **settings}):
        from jaxbart.tasks.translate import TranslationStream

        return TranslationStream(runtime, task=task, **settings)
    return Streaming(runtime, task=task, long=long, **settings)


def translates(runtime: Runtime, settings: Mapping[str, Any]) -> bool:
    """Whether the model, given these settings, is known to write another language than it reads."""
    if (task := settings.get("task")) is not None:
        return isinstance(task, str) and task in task_pairs(runtime)
    if is_marian(runtime) or runtime.optional_tokenizer is None:
        return is_marian(runtime)
    tokenizer = runtime.tokenizer.for_options({**runtime.settings.options, **settings})
    source, target = tokenizer.source_language, tokenizer.target_language
    return bool(source and target and source != target)


class PerInput:
    """Each input has a task of its own. Their requests share batches wherever they compile alike.

    Args:
        make_task: has the call's settings, and takes keywords that replace them.
        per_input: those keywords, for each input in order.
    """

    def __init__(
        self, make_task: Callable[..., TaskInRounds[Any]], per_input: Sequence[Mapping[str, Any]]
    ) -> None:
        holds = is_list_of(
            per_input, lambda x: isinstance(x, Mapping) and is_list_of([*x], _is_text)
        )
        require(
            holds, "per_input", per_input, "a list with a dictionary of settings for each input"
        )
        for name in _FOR_THE_WHOLE_CALL.intersection(itertools.chain(*per_input)):
            raise JaxbartError(f"{name} is for the whole call; move it out of per_input.")
        self._make_task, self._per_input = make_task, iter(per_input)
        self._numbers = itertools.count()

    def prepare(self, input: Any, name: str) -> Item:
        with blamed_on(name):
            if (settings := next(self._per_input, None)) is None:
                raise JaxbartError("per_input has no entry for it; give one for each input.")
            task = self._make_task(**settings)
        return task, task.prepare(input, name)

    def run(self, items: Iterable[Item]) -> Iterator[Result]:
        items = iter(items)
        if first := next(items, None):
            numbered = zip(itertools.chain([first], items), self._numbers, strict=False)
            rounds = (task.first_round(item, number) for (task, item), number in numbered)
            yield from run_rounds(first[0].generation.decode, rounds)


def check_one_for_each(texts: object, per_input: object) -> None:
    """Raise if the number of texts is known, and `per_input` has another."""
    texts = [texts] if isinstance(texts, str) else texts
    if (
        isinstance(texts, Sized)
        and isinstance(per_input, Sequence)
        and len(texts) != len(per_input)
    ):
        raise JaxbartError(
            f"per_input has {len(per_input):,} entries for {len(texts):,} inputs; give one each."
        )


def _is_text(name: object) -> bool:
    return isinstance(name, str)
