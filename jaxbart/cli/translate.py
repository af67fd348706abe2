"""The command that translates documents."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Annotated, Any

from jaxbart.cli import flags as groups
from jaxbart.cli.flags import JOB_FLAGS, Files, TextField, model_flag, task_flag, with_flags
from jaxbart.cli.generate import run_generation
from jaxbart.cli.job import Job
from jaxbart.errors import JaxbartError
from jaxbart.files.glossaries import read_glossary
from jaxbart.files.rows import field_or_default
from jaxbart.tokenize.languages import M2M100

_OPUS_MT = "Helsinki-NLP/opus-mt-{}-{}"


@with_flags(*JOB_FLAGS, groups.aligning, groups.decoding)
def translate(
    files: Files,
    source: Annotated[str | None, task_flag("The texts' language, as en.", "--from")] = None,
    target: Annotated[str | None, task_flag("The language to write, as de.", "--to")] = None,
    model: Annotated[str | None, model_flag("By default, the pair's OPUS-MT model.")] = None,
    glossary: Annotated[
        str | None,
        task_flag("A table or JSON file of terms, and the translations they must have."),
    ] = None,
    protect: Annotated[
        bool, task_flag("Keep markup, code, placeholders, addresses and unspellable names.")
    ] = True,
    field: TextField = None,
    **flags: Any,
) -> None:
    """Translate texts of any length sentence by sentence, and keep their layout and markup."""
    if glossary is not None:
        flags["glossary"] = read_glossary(glossary, flags.get("encoding"), (source, target))
    if not protect:  # Only then, so that a job that was begun without the flag resumes.
        flags["protect"] = False
    if model is None:
        flags["model"] = _default_model(source, target)  # This choice is what sets the languages.
    else:
        flags |= {"model": model, "source_language": source, "target_language": target}
    with (
        _naming_another_model(source, target) if model is None else nullcontext(),
        Job("translate", files, [field_or_default(field, "text")], flags, is_verbatim=True) as job,
    ):
        from jaxbart.tasks.translate import Translator

        run_generation(job, Translator, keep_lines=True)


def _default_model(source: str | None, target: str | None) -> str:
    if not all(re.fullmatch(r"[A-Za-z_]{2,20}", code or "") for code in (source, target)):
        raise JaxbartError("Give both languages by code, as --from en --to de, or give a --model.")
    return _OPUS_MT.format(source, target)


@contextmanager
def _naming_another_model(source: str | None, target: str | None) -> Iterator[None]:
    """OPUS-MT has no model for many pairs, such as en to pt. Name one that has the pair."""
    try:
        yield
    except JaxbartError as error:
        # The Hub answers 401 for a repository that does not exist, and a mirror 403 or 404.
        response = getattr(error.__context__, "response", None)
        if getattr(response, "status_code", None) not in (401, 403, 404):
            raise
        if {source, target} <= set(M2M100["m2m100"].split()):
            remedy = "add --model facebook/m2m100_418M, which has this pair"
        else:
            remedy = (
                "check both codes, or try the 200 languages of --model "
                "facebook/nllb-200-distilled-600M, whose codes are like eng_Latn"
            )
        raise JaxbartError(
            f"The Hub has no {_OPUS_MT.format(source, target)}, the default model for {source} to "
            f"{target}; {remedy}."
        ) from None
