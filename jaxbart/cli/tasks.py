"""The commands that fill, label, tag, search, embed or score each row of text."""

from dataclasses import asdict
from typing import Annotated, Any

from jaxbart.cli import flags as groups
from jaxbart.cli.flags import (
    JOB_FLAGS,
    Files,
    TextField,
    io_flag,
    model_flag,
    task_flag,
    task_flags,
    with_flags,
)
from jaxbart.cli.generate import BART_CNN
from jaxbart.cli.job import Job, Shown
from jaxbart.errors import JaxbartError
from jaxbart.files.rows import Field, field_or_default
from jaxbart.tasks.base import arguments

_SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
_MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@with_flags(task_flags(arguments.FillMaskArguments, "facebook/bart-base"), *JOB_FLAGS)
def fill_mask(files: Files, field: TextField = None, **flags: Any) -> None:
    """Fill each <mask>: with a span by BART, or with a token by BERT and RoBERTa."""

    def show(filling: Any) -> Shown:
        masks = asdict(filling)["masks"]
        several = {"masks": masks} if len(masks) > 1 else {}
        ranked = [", ".join(f"{x.token} {x.score:.3f}" for x in mask) for mask in filling.masks]
        fields = {"text": filling.text, "candidates": masks[0]} | several
        return Shown(["\t".join([filling.text, *ranked])], fields)

    with Job("fill-mask", files, [field_or_default(field, "text")], flags) as job:
        from jaxbart.tasks.fill_mask import MaskFiller

        job.run(MaskFiller, show)


@with_flags(task_flags(arguments.ClassifyArguments, "facebook/bart-large-mnli"), *JOB_FLAGS)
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

    with Job("classify", files, fields, flags, logits=logits or None) as job:
        from jaxbart.tasks.classify import Classifier

        job.run(Classifier, show)


@with_flags(task_flags(arguments.TagArguments, "dslim/bert-base-NER"), *JOB_FLAGS)
def tag(files: Files, field: TextField = None, **flags: Any) -> None:
    """Find the names and other entities in texts of any length."""

    def show(tagging: Any) -> Shown:
        # Tabs separate the entities, so a tab inside an entity becomes a space.
        found = (f"{' '.join(x.text.split())} ({x.label})" for x in tagging.entities)
        return Shown(["\t".join(found)], asdict(tagging))

    with Job("tag", files, [field_or_default(field, "text")], flags, is_verbatim=True) as job:
        from jaxbart.tasks.tag import Tagger

        job.run(Tagger, show)


@with_flags(task_flags(arguments.AnswerArguments, _SQUAD), *JOB_FLAGS)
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


@with_flags(task_flags(arguments.EmbedArguments, _MINILM), *JOB_FLAGS)
def embed(files: Files, field: TextField = None, **flags: Any) -> None:
    """Give a vector for each text."""

    def show(vector: Any) -> Shown:
        numbers = list(map(str, vector))  # As short as float32 allows.
        return Shown([" ".join(numbers)], {"embedding": list(map(float, numbers))})

    with Job("embed", files, [field_or_default(field, "text")], flags) as job:
        from jaxbart.tasks.embed import Embedder

        job.run(Embedder, show)


@with_flags(task_flags(arguments.ScoreArguments), groups.languages, *JOB_FLAGS)
def score(
    files: Files,
    field: Annotated[
        str | None,
        io_flag("The text, or the source; by default text.", "--field", "--source-field"),
    ] = None,
    target_field: Annotated[str | None, io_flag("Score this, given the source.")] = None,
    model: Annotated[str | None, model_flag("By default GPT-2, or with a target BART.")] = None,
    **flags: Any,
) -> None:
    """Give the log-likelihood of a text, or of a target given a source."""
    fields = [field_or_default(field, "text")]
    fields += [Field(target_field, "--target-field")] if target_field else []
    model = model or (BART_CNN if target_field else "openai-community/gpt2")
    with Job("score", files, fields, flags | {"model": model}) as job:
        from jaxbart.tasks.score import Scorer

        job.run(Scorer, lambda x: Shown([f"{x.score:.4f}"], asdict(x)))
