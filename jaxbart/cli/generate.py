"""The flags of `summarize` and `generate`."""

import json
from collections.abc import Callable
from typing import Annotated, Any, Literal

import typer

from jaxbart.cli.job import run_job
from jaxbart.config import Precision
from jaxbart.errors import JaxbartError

_STOPPING_RULES = {"true": True, "false": False, "never": "never"}
_ID_LISTS = ("eos_token_id", "forced_eos_token_id", "suppress_tokens")


def _panel(title: str) -> Callable[..., Any]:
    def flag(help: str, **settings: Any) -> Any:
        return typer.Option(help=help, rich_help_panel=title, **settings)

    return flag


_io, _model = _panel("Input and output"), _panel("Model and speed")
_length, _beams = _panel("Length"), _panel("Beam search")
_sampling, _tokens = _panel("Sampling"), _panel("Constraints on tokens")


def generation_command(task: str | None) -> Callable[..., None]:
    # Decoding flags default to None, which leaves the checkpoint's own value in force.
    def command(
        files: Annotated[
            list[str],
            typer.Argument(
                help="Text, JSONL, JSON, CSV or TSV files, folders of texts, or - for standard "
                "input. A text file is one input; so is each row of the others."
            ),
        ],
        field: Annotated[str, _io("The column or key that holds the text.")] = "text",
        long: Annotated[
            Literal["error", "truncate"], _io("What to do with input over the model's window.")
        ] = "error",
        format: Annotated[Literal["text", "jsonl"], _io("How to print results.")] = "text",
        log_probs: Annotated[bool, _io("Add each token's log-probability to JSONL.")] = False,
        stream: Annotated[bool, _io("Print text as it is generated; one beam.")] = False,
        model: Annotated[str, _model("A Hub name or a folder.")] = "facebook/bart-large-cnn",
        revision: Annotated[str | None, _model("A branch, tag or commit on the Hub.")] = None,
        precision: Annotated[Precision, _model("Narrower is faster and smaller.")] = "float32",
        batch_size: Annotated[int, _model("Inputs decoded at once on each device.")] = 8,
        drafts: Annotated[bool | None, _model("Check copied tokens several at a time.")] = None,
        min_length: Annotated[int | None, _length("Counts the start token.")] = None,
        max_length: Annotated[int | None, _length("Counts the start token.")] = None,
        min_new_tokens: Annotated[int | None, _length("Counts generated tokens.")] = None,
        max_new_tokens: Annotated[int | None, _length("Counts generated tokens.")] = None,
        num_beams: Annotated[int | None, _beams("1 is greedy decoding.")] = None,
        num_return_sequences: Annotated[int | None, _beams("Beams or samples to print.")] = None,
        length_penalty: Annotated[float | None, _beams("Divide scores by length ** this.")] = None,
        length_alpha: Annotated[float | None, _beams("The Transformer paper's penalty.")] = None,
        early_stopping: Annotated[
            Literal["true", "false", "never"] | None, _beams("When to stop looking for better.")
        ] = None,
        do_sample: Annotated[bool | None, _sampling("Sample; implies one beam.")] = None,
        temperature: Annotated[float | None, _sampling("Divide logits by this.")] = None,
        top_k: Annotated[int | None, _sampling("Keep this many of the best tokens.")] = None,
        top_p: Annotated[float | None, _sampling("Keep this much probability.")] = None,
        min_p: Annotated[float | None, _sampling("Keep tokens this near the best.")] = None,
        seed: Annotated[int | None, _sampling("Make samples repeatable.")] = None,
        decoder_prefix: Annotated[str | None, _tokens("Text for the output to continue.")] = None,
        repetition_penalty: Annotated[float | None, _tokens("Above 1 discourages repeats.")] = None,
        no_repeat_ngram_size: Annotated[int | None, _tokens("Never repeat such an n-gram.")] = None,
        encoder_no_repeat_ngram_size: Annotated[
            int | None, _tokens("Never copy such an n-gram from the source.")
        ] = None,
        bad_words_ids: Annotated[str | None, _tokens("Banned runs, as [[7, 8], [9]].")] = None,
        suppress_tokens: Annotated[str | None, _tokens("Banned ids, as 7,8.")] = None,
        eos_token_id: Annotated[str | None, _tokens("Ids that end the output, as 2,4.")] = None,
        decoder_start_token_id: Annotated[int | None, _tokens("The decoder's first input.")] = None,
        forced_bos_token_id: Annotated[int | None, _tokens("The first generated id.")] = None,
        forced_eos_token_id: Annotated[str | None, _tokens("The id at the maximum length.")] = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if value is not None}
        run_job(**_parsed(given | {"task": task}))

    return command


def _parsed(flags: dict[str, Any]) -> dict[str, Any]:
    for name in flags.keys() & {*_ID_LISTS, "bad_words_ids"}:
        try:
            text = flags[name].strip()
            flags[name] = json.loads(text if text.startswith("[") else f"[{text}]")
        except (ValueError, RecursionError):
            example = "7,8" if name in _ID_LISTS else "[[7, 8], [9]]"
            flag = "--" + name.replace("_", "-")
            raise JaxbartError(
                f"{flag} takes ids such as {example}, not {flags[name]!r}."
            ) from None
    if "early_stopping" in flags:
        flags["early_stopping"] = _STOPPING_RULES[flags["early_stopping"]]
    return flags
