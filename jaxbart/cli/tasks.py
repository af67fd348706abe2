"""The commands that fill, label, tag, search, embed or score each row of text."""

from dataclasses import asdict
from typing import Annotated, Any, Literal

from jaxbart.cli import flags as groups
from jaxbart.cli.flags import (
    JOB_FLAGS,
    LONG_HELP,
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
from jaxbart.cli.generate import BART_CNN
from jaxbart.cli.job import Job, Shown
from jaxbart.errors import JaxbartError
from jaxbart.files.rows import Field, field_or_default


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
    logits: Annotated[
        bool, io_flag("In text format, print the logit and not the probability.", "--logits")
    ] = False,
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

    def show(found: Any) -> Shown:
        number = (found.logits if logits else found.scores)[found.label]
        return Shown([f"{found.label}\t{number:.3f}"], asdict(found))

    job = Job("classify", files, fields, flags, logits=logits or None)
    with job:
        from jaxbart.tasks.classify import Classifier

        job.run(Classifier, show)


def _tagging(
    grouping: Annotated[
        Literal["word", "token", "none"],
        task_flag("Join words or tokens into entities, or give each token its label."),
    ] = "word",
    window: Annotated[int | None, task_flag("Tokens read at once; by default the most.")] = None,
    stride: Annotated[
        int | None, task_flag("Tokens that windows share; by default a quarter.")
    ] = None,
    model: ModelName = "dslim/bert-base-NER",
) -> None: ...


@with_flags(_tagging, *JOB_FLAGS)
def tag(files: Files, field: TextField = None, **flags: Any) -> None:
    """Find the names and other entities in texts of any length."""

    def show(tagging: Any) -> Shown:
        # Tabs separate the entities, so a tab inside an entity becomes a space.
        found = (f"{' '.join(x.text.split())} ({x.label})" for x in tagging.entities)
        return Shown(["\t".join(found)], asdict(tagging))

    with Job("tag", files, [field_or_default(field, "text")], flags, is_verbatim=True) as job:
        from jaxbart.tasks.tag import Tagger

        job.run(Tagger, show)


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
    field: Annotated[
        str | None, io_flag("The context's column or key; by default context.")
    ] = None,
    **flags: Any,
) -> None:
    """Find the span of a text, of any length, that answers a question."""
    asked = [] if question else [Field(question_field, "--question-field")]
    fields = [*asked, field_or_default(field, "context")]
    with Job("answer", files, fields, flags, first_input=question, is_verbatim=True) as job:
        from jaxbart.tasks.answer import Answerer

        job.run(Answerer, lambda x: Shown([x.answer], asdict(x)))


# These default to None, which leaves the checkpoint's sentence-transformers settings in force.
def _pooling(
    pooling: Annotated[
        Literal["mean", "first", "last", "max"] | None,
        task_flag("Which tokens' states; by default the checkpoint's choice, or mean."),
    ] = None,
    normalize: Annotated[
        bool | None, task_flag("Scale each vector to length 1; by default as the checkpoint does.")
    ] = None,
    prompt: Annotated[str | None, task_flag("Put this before each text.")] = None,
    long: Annotated[Literal["error", "truncate"] | None, io_flag(LONG_HELP)] = None,
    model: ModelName = "sentence-transformers/all-MiniLM-L6-v2",
) -> None: ...


@with_flags(_pooling, *JOB_FLAGS)
def embed(files: Files, field: TextField = None, **flags: Any) -> None:
    """Give a vector for each text."""

    def show(vector: Any) -> Shown:
        numbers = list(map(str, vector))  # As short as float32 allows.
        return Shown([" ".join(numbers)], {"embedding": list(map(float, numbers))})

    former_defaults = {"pooling": "mean", "normalize": False, "long": "error"}
    fields = [field_or_default(field, "text")]
    job = Job("embed", files, fields, flags, former_defaults=former_defaults)
    with job:
        from jaxbart.tasks.embed import Embedder

        job.run(Embedder, show)


@with_flags(groups.languages, *JOB_FLAGS)
def score(
    files: Files,
    field: Annotated[
        str | None,
        io_flag("The text, or the source; by default text.", "--field", "--source-field"),
    ] = None,
    target_field: Annotated[str | None, io_flag("Score this, given the source.")] = None,
    long: AnyLong = "error",
    task: TaskName = None,
    model: Annotated[str | None, model_flag("By default GPT-2, or with a target BART.")] = None,
    **flags: Any,
) -> None:
    """Give the log-likelihood of a text, or of a target given a source."""
    fields = [field_or_default(field, "text")]
    fields += [Field(target_field, "--target-field")] if target_field else []
    model = model or (BART_CNN if target_field else "openai-community/gpt2")
    job = Job("score", files, fields, flags | {"model": model, "long": long, "task": task})
    with job:
        from jaxbart.tasks.score import Scorer

        job.run(Scorer, lambda x: Shown([f"{x.score:.4f}"], asdict(x)))
