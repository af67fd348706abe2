"""The commands that read rows of text and give a result for each."""

from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

from jaxbart.cli import flags as groups
from jaxbart.cli.display import print_stream
from jaxbart.cli.flags import (
    JOB_FLAGS,
    AnyLong,
    CutOrRefuse,
    Files,
    ModelName,
    TaskName,
    TextField,
    io_flag,
    model_flag,
    task_flag,
    with_flags,
)
from jaxbart.cli.job import Job, Shown
from jaxbart.errors import JaxbartError
from jaxbart.files.rows import Field, field_or_default

if TYPE_CHECKING:
    from jaxbart.tasks.results import Result

_BART_CNN = "facebook/bart-large-cnn"


def _generating(
    field: TextField = None,
    log_probs: Annotated[bool, io_flag("Add each token's log-probability to JSONL.")] = False,
    stream: Annotated[bool, io_flag("Print text as it is generated; one beam.")] = False,
    model: ModelName = _BART_CNN,
) -> None: ...


@with_flags(_generating, *JOB_FLAGS, groups.decoding)
def summarize(files: Files, long: AnyLong = "chunk", **flags: Any) -> None:
    """Summarise texts of any length, with the checkpoint's settings for summaries."""
    _generate(files, long=long, task="summarization", **flags)


@with_flags(_generating, *JOB_FLAGS, groups.decoding)
def generate(files: Files, long: AnyLong = "error", task: TaskName = None, **flags: Any) -> None:
    """Translate, rewrite or continue texts, with the model's general decoding settings."""
    _generate(files, long=long, task=task, **flags)


def _generate(
    files: list[str], field: str | None = None, *, log_probs: bool, stream: bool, **flags: Any
) -> None:
    job = Job("generate", files, [field_or_default(field, "text")], flags, log_probs=log_probs)
    if stream and (job.as_jsonl or job.output):
        raise JaxbartError("--stream prints plain text; leave out --format jsonl and --output.")
    if log_probs and not job.as_jsonl:
        raise JaxbartError("--log-probs needs --format jsonl.")

    def show(result: "Result") -> Shown:
        return Shown(
            [x.text for x in (result, *result.alternatives)], _generated(result, log_probs)
        )

    with job:
        from jaxbart.tasks.generation import Generation, Streaming

        if stream:
            job.run(Streaming, _print_pieces)
        else:
            job.run(partial(Generation, first_number=job.good_rows_done), show)


def _print_pieces(pieces: Iterable[str]) -> Shown:
    print_stream(pieces)
    return Shown([""], {})


def _generated(result: "Result", log_probs: bool) -> dict[str, Any]:
    fields = {name: getattr(result, name) for name in ("text", "tokens", "score", "finish_reason")}
    if log_probs:
        fields["log_probs"] = result.log_probs
    if result.alternatives:
        fields["alternatives"] = [_generated(other, log_probs) for other in result.alternatives]
    if result.parts:
        fields["parts"] = [part.text for part in result.parts]
    return fields


@with_flags(*JOB_FLAGS)
def fill_mask(
    files: Files,
    field: TextField = None,
    top_k: Annotated[int, task_flag("How many candidates for each mask.")] = 5,
    model: ModelName = "facebook/bart-base",
    **flags: Any,
) -> None:
    """Fill each <mask>: with a span by BART, or with a token by BERT and RoBERTa."""

    def show(filling: Any) -> Shown:
        masks = asdict(filling)["masks"]
        several = {"masks": masks} if len(masks) > 1 else {}
        ranked = [", ".join(f"{x.token} {x.score:.3f}" for x in mask) for mask in filling.masks]
        fields = {"text": filling.text, "candidates": masks[0]} | several
        return Shown(["\t".join([filling.text, *ranked])], fields)

    job = Job(
        "fill-mask",
        files,
        [field_or_default(field, "text")],
        flags | {"model": model, "top_k": top_k},
    )
    with job:
        from jaxbart.tasks.fill_mask import MaskFiller

        job.run(MaskFiller, show)


def _zero_shot(
    template: Annotated[str | None, task_flag("The claim to test, with {} for a label.")] = None,
    multi_label: Annotated[bool, task_flag("Score each label on its own.")] = False,
    long: CutOrRefuse = "error",
    model: ModelName = "facebook/bart-large-mnli",
) -> None: ...


@with_flags(_zero_shot, *JOB_FLAGS)
def classify(
    files: Files,
    field: TextField = None,
    pair_field: Annotated[str | None, io_flag("The second text of a pair.")] = None,
    labels: Annotated[str | None, task_flag("Choose among these, as a,b,c: zero-shot.")] = None,
    **flags: Any,
) -> None:
    """Label texts or pairs, with the model's own labels or with yours."""
    fields = [
        field_or_default(field, "text"),
        *([Field(pair_field, "--pair-field")] if pair_field else []),
    ]
    if labels is not None:
        if pair_field:
            raise JaxbartError("--labels takes single texts; leave out --pair-field.")
        flags["labels"] = [label.strip() for label in labels.split(",") if label.strip()]
    job = Job("classify", files, fields, flags)
    with job:
        from jaxbart.tasks.classify import Classifier

        job.run(
            Classifier,
            lambda x: Shown([f"{x.label}\t{x.scores[x.label]:.3f}"], asdict(x)),
        )


def _windows(
    window: Annotated[int | None, task_flag("Tokens read at once; by default 384.")] = None,
    stride: Annotated[
        int | None, task_flag("Tokens that windows share; by default a third.")
    ] = None,
    max_answer_length: Annotated[int, task_flag("In tokens.")] = 30,
    model: ModelName = "distilbert/distilbert-base-cased-distilled-squad",
) -> None: ...


@with_flags(_windows, *JOB_FLAGS)
def answer(
    files: Files,
    question: Annotated[str | None, task_flag("Ask this of every text.")] = None,
    question_field: Annotated[str, io_flag("Otherwise, each row's own question.")] = "question",
    field: Annotated[str, io_flag("The column or key that holds the context.")] = "context",
    **flags: Any,
) -> None:
    """Find the span of a text, of any length, that answers a question."""
    asked = [] if question else [Field(question_field, "--question-field")]
    job = Job("answer", files, [*asked, Field(field)], flags, first_input=question)
    with job:
        from jaxbart.tasks.answer import Answerer

        job.run(Answerer, lambda x: Shown([x.answer], asdict(x)))


def _pooling(
    pooling: Annotated[
        Literal["mean", "first", "last"], task_flag("Which tokens' states.")
    ] = "mean",
    normalize: Annotated[bool, task_flag("Scale each vector to length 1.")] = False,
    long: CutOrRefuse = "error",
    model: ModelName = "sentence-transformers/all-MiniLM-L6-v2",
) -> None: ...


@with_flags(_pooling, *JOB_FLAGS)
def embed(files: Files, field: TextField = None, **flags: Any) -> None:
    """Give a vector for each text."""

    def show(vector: Any) -> Shown:
        numbers = list(map(str, vector))  # As short as float32 allows.
        return Shown([" ".join(numbers)], {"embedding": list(map(float, numbers))})

    job = Job("embed", files, [field_or_default(field, "text")], flags)
    with job:
        from jaxbart.tasks.embed import Embedder

        job.run(Embedder, show)


@with_flags(*JOB_FLAGS)
def score(
    files: Files,
    field: Annotated[
        str, io_flag("The text, or the source.", "--field", "--source-field")
    ] = "text",
    target_field: Annotated[str | None, io_flag("Score this, given the source.")] = None,
    long: AnyLong = "error",
    task: TaskName = None,
    model: Annotated[str | None, model_flag("By default GPT-2, or with a target BART.")] = None,
    **flags: Any,
) -> None:
    """Give the log-likelihood of a text, or of a target given a source."""
    fields = [Field(field), *([Field(target_field, "--target-field")] if target_field else [])]
    model = model or (_BART_CNN if target_field else "openai-community/gpt2")
    job = Job("score", files, fields, flags | {"model": model, "long": long, "task": task})
    with job:
        from jaxbart.tasks.score import Scorer

        job.run(Scorer, lambda x: Shown([f"{x.score:.4f}"], asdict(x)))
