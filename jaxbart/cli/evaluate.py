"""`evaluate`: measure a model, or outputs that exist already, against references."""

import json
from typing import Annotated, Any, Literal

from jaxbart.cli import flags as groups
from jaxbart.cli import startup
from jaxbart.cli.display import with_progress
from jaxbart.cli.flags import (
    Files,
    TaskName,
    io_flag,
    model_flag,
    pop_read_options,
    task_flag,
    with_flags,
)
from jaxbart.files.text import require_readable
from jaxbart.tasks.base.arguments import LONG_HELP

_METRICS = "rouge, bleu, perplexity, accuracy, squad, retrieval, wer"


def _running(
    long: Annotated[Literal["error", "truncate", "chunk"] | None, io_flag(LONG_HELP)] = None,
    task: TaskName = None,
) -> None: ...


@with_flags(
    _running,
    groups.languages,
    groups.reading,
    groups.tokenizing,
    groups.loading,
    groups.batching,
    groups.decoding,
)
def evaluate(
    files: Files,
    model: Annotated[str | None, model_flag("A Hub name or a folder.")] = None,
    metric: Annotated[
        list[str] | None, task_flag(f"Any of {_METRICS}; by default all that fit.")
    ] = None,
    source_field: Annotated[str | None, io_flag("The input.", "--source-field", "--field")] = None,
    pair_field: Annotated[str | None, io_flag("A second input, or a question's context.")] = None,
    target_field: Annotated[str | None, io_flag("The reference, or a list of them.")] = None,
    prediction_field: Annotated[str | None, io_flag("Measure this, and run no model.")] = None,
    **flags: Any,
) -> None:
    """Print ROUGE, BLEU, perplexity, accuracy, word errors or other scores, as JSON."""
    names = [name.strip() for given in metric or [] for name in given.split(",")]
    for path in files:
        require_readable(path)
    options = pop_read_options(flags)

    from jaxbart.analysis import metrics

    metrics.check_request(names, model is not None, prediction_field)
    if prediction_field:
        found = metrics.measure_predictions(files, options, names, prediction_field, target_field)
    else:
        from jaxbart.analysis.evaluate import measure_model

        runtime, settings = (
            startup.load_runtime(flags | {"model": model}),
            startup.task_settings(flags),
        )
        fields = (source_field, pair_field, target_field)
        with startup.interruptible():
            found = measure_model(runtime, files, options, names, fields, settings, with_progress)
    print(json.dumps(found))
