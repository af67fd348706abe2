"""Groups of flags that several commands share. Each group is a function's signature."""

import inspect
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, Literal

import typer

from jaxbart.config import Precision
from jaxbart.decoding.options import BIASES, DECLARED, IDS, RUNS, SAMPLING
from jaxbart.errors import JaxbartError
from jaxbart.files.records import ReadOptions
from jaxbart.files.rows import InputFormat
from jaxbart.files.text import read_lines, read_text
from jaxbart.tasks.base.arguments import LONG_HELP, declared

_STOPPING_RULES = {"true": True, "false": False, "never": "never"}
# The options whose flags take text where `Options` has ids, or a word where it has a value.
_FLAG_TYPES: dict[str, Any] = {
    "decoder_prefix": str,
    "required_phrases": list[str],
    "choices": str,
    "regex": str,
    "json_schema": str,
    "stop": list[str],
    "early_stopping": Literal["true", "false", "never"],
}
_EXAMPLES = {IDS: "7,8", RUNS: "[[7, 8], [9]]", BIASES: "[[[7, 8], -2.5]]"}
_AS_JSON = {
    option.name: _EXAMPLES[option.metadata["rule"]]
    for option in DECLARED
    if option.metadata["rule"] in _EXAMPLES and option.name not in _FLAG_TYPES
}
Command = Callable[..., None]


def panel(title: str) -> Callable[..., Any]:
    def flag(help: str, *names: str) -> Any:
        return typer.Option(*names, help=help, rich_help_panel=title)

    return flag


io_flag, model_flag, task_flag = panel("Input and output"), panel("Model and speed"), panel("Task")

ModelName = Annotated[str, model_flag("A Hub name or a folder.")]
Files = Annotated[
    list[str],
    typer.Argument(
        help="Text, JSONL, JSON, CSV, TSV, Parquet or Arrow files, folders, or - for standard "
        "input. A text file is one input; so is each row of the others."
    ),
]
TextField = Annotated[
    str | None, io_flag("The text's column or key, such as translation.en; by default text.")
]
MODULE_HELP = "FILE.py:FUNCTION, which gets the Config and returns a module with your layers."
CutOrRefuse = Annotated[Literal["error", "truncate"], io_flag(LONG_HELP)]
AnyLong = Annotated[Literal["error", "truncate", "chunk"], io_flag(LONG_HELP)]
TaskName = Annotated[str | None, model_flag("Apply this of the checkpoint's task_specific_params.")]


def with_flags(*groups: Command | Iterable[inspect.Parameter]) -> Callable[[Command], Command]:
    """Add the groups' flags to a command, which takes those that are not None as `**flags`."""

    def parameters(group: Any) -> Iterable[inspect.Parameter]:
        listed = inspect.signature(group).parameters.values() if callable(group) else group
        return (x.replace(kind=x.KEYWORD_ONLY) for x in listed if x.kind != x.VAR_KEYWORD)

    def decorate(command: Command) -> Command:
        own = inspect.signature(command).parameters

        def run(**flags: Any) -> None:
            command(**_parsed({k: x for k, x in flags.items() if x is not None or k in own}))

        merged = [x for group in (command, *groups) for x in parameters(group)]
        run.__signature__ = inspect.Signature(merged)  # type: ignore[attr-defined]
        run.__annotations__ = {x.name: x.annotation for x in merged}
        run.__doc__, run.__name__ = command.__doc__, command.__name__
        return run

    return decorate


def loading(
    revision: Annotated[str | None, model_flag("A branch, tag or commit on the Hub.")] = None,
    subfolder: Annotated[str | None, model_flag("The folder inside it with the model.")] = None,
    precision: Annotated[
        Precision, model_flag("Fewer bits are smaller, and usually faster.")
    ] = "float32",
    module: Annotated[str | None, model_flag(MODULE_HELP)] = None,
) -> None: ...


def reading(
    lines: Annotated[bool, io_flag("Each line of a text file is an input.", "--lines")] = False,
    input_format: Annotated[
        InputFormat | None, io_flag("For pipes and odd names; by default from the name.")
    ] = None,
    encoding: Annotated[str | None, io_flag("Such as cp1251; by default UTF-8.")] = None,
) -> None: ...


def tokenizing(
    special_tokens: Annotated[
        bool | None,
        io_flag("Read </s>, <mask> and the like as tokens, and keep them.", "--special-tokens"),
    ] = None,
) -> None: ...


def languages(
    source_language: Annotated[
        str | None, task_flag("As en, for a model of many.", "--source-language", "--from")
    ] = None,
    target_language: Annotated[
        str | None, task_flag("As de, for a model of many.", "--target-language", "--to")
    ] = None,
) -> None: ...


def aligning(
    align: Annotated[
        bool | None, io_flag("Add the offsets of linked words to JSONL.", "--align")
    ] = None,
) -> None: ...


def batching(
    batch_size: Annotated[int | None, model_flag("Inputs run at once on a device.")] = None,
) -> None: ...


def output(
    format: Annotated[
        Literal["text", "jsonl"] | None, io_flag("By default text, or jsonl for such an --output.")
    ] = None,
    output: Annotated[str | None, io_flag("Write here. The same command again resumes.")] = None,
) -> None: ...


def _flag(name: str, kind: Any, flag: Any, default: Any = None) -> inspect.Parameter:
    keyword, annotation = inspect.Parameter.KEYWORD_ONLY, Annotated[kind, flag]
    return inspect.Parameter(name, keyword, default=default, annotation=annotation)


def task_flags(arguments: Any, model: str | None = None) -> Iterator[inspect.Parameter]:
    """One for each setting of a task that needs no parsing, and for its usual `model`."""
    for name, (kind, setting) in declared(arguments).items():
        if name not in ("batch_size", "labels"):
            yield _flag(name, kind, task_flag(setting.help), setting.default)
    if model:
        yield _flag("model", str, model_flag("A Hub name or a folder."), model)


def _decoding_flags() -> Iterator[inspect.Parameter]:
    """One for each option with a help text. Left out, it keeps the checkpoint's own value."""
    yield _flag("drafts", bool | None, model_flag("Check copied tokens several at a time."))
    yield _flag("seed", int | None, panel(SAMPLING)("Make samples repeatable."))
    for option in DECLARED:
        if help := option.metadata["help"]:
            kind = _FLAG_TYPES.get(option.name, str if option.name in _AS_JSON else option.type)
            yield _flag(option.name, kind | None, panel(option.metadata["group"])(help))


decoding = tuple(_decoding_flags())

# Every command that runs a task over files has these. `Job` knows what to do with them.
JOB_FLAGS = (reading, tokenizing, output, loading, batching)


def pop_read_options(flags: dict[str, Any]) -> ReadOptions:
    """Take the flags of the `reading` group out of `flags`."""
    names = flags.keys() & inspect.signature(reading).parameters.keys()
    return ReadOptions(**{name: flags.pop(name) for name in names})


def _parsed(flags: dict[str, Any]) -> dict[str, Any]:
    for name in flags.keys() & _AS_JSON:
        try:
            text = flags[name].strip()
            flags[name] = json.loads(text if text.startswith("[") else f"[{text}]")
        except (ValueError, RecursionError):
            flag = "--" + name.replace("_", "-")
            raise JaxbartError(
                f"{flag} takes ids such as {_AS_JSON[name]}, not {flags[name]!r}."
            ) from None
    if "choices" in flags:
        flags["choices"] = read_lines(flags["choices"], flags.get("encoding"))
    if "json_schema" in flags:
        flags["json_schema"] = _read_schema(flags["json_schema"], flags.get("encoding"))
    if "early_stopping" in flags:
        flags["early_stopping"] = _STOPPING_RULES[flags["early_stopping"]]
    return flags


def _read_schema(file: str, encoding: str | None) -> Any:
    if file.lstrip().startswith("{"):
        raise JaxbartError("--json-schema takes the name of a file; save the schema in one.")
    try:
        schema = json.loads(read_text(file, encoding))
    except (json.JSONDecodeError, RecursionError) as error:
        raise JaxbartError(f"{file} is not JSON ({error}); correct it.") from None
    if not isinstance(schema, dict):
        raise JaxbartError(f'{file} holds no schema; write one such as {{"type": "string"}}.')
    return schema
