"""Rows of Parquet and Arrow files, a batch at a time."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import IO, Any

from jaxbart.errors import JaxbartError
from jaxbart.files.classes import with_class_names
from jaxbart.files.rows import Field, InputFormat, Row, find_key
from jaxbart.files.text import first_bytes

_BATCH_ROWS = 256
ARROW_FILE = b"ARROW1\0\0"

_ReadBatches = Callable[[list[str]], Iterator[Any]]  # Takes the names of the wanted columns.


def columnar_rows(
    raw: IO[bytes], name: str, fields: Sequence[Field], format: InputFormat
) -> Iterator[Row]:
    """Each row, with only the columns that hold `fields` and its id."""
    import pyarrow  # Late, to keep `--help` fast.

    try:
        schema, read_batches = (_open_parquet if format == "parquet" else _open_arrow)(raw)
        batches, features = read_batches(_columns(schema.names, name, fields)), _features(schema)
        rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, row in enumerate(rows, 1):
            yield f"{name}, row {number}", with_class_names(row, features)
    except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError, MemoryError) as error:
        cause = str(error).partition("\n")[0] or "a part of it is too large for memory"
        raise JaxbartError(
            f"{name} is not a whole {format.title()} file ({cause:.200}); "
            "download or save it again."
        ) from None


def _open_parquet(raw: IO[bytes]) -> tuple[Any, _ReadBatches]:
    from pyarrow import parquet

    # With a buffer, even a row group is never in memory whole.
    file = parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
    return file.schema_arrow, lambda x: file.iter_batches(_BATCH_ROWS, columns=x, use_threads=False)


def _open_arrow(raw: IO[bytes]) -> tuple[Any, _ReadBatches]:
    from pyarrow import ipc

    if first_bytes(raw).startswith(ARROW_FILE):
        reader = ipc.open_file(raw)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        reader = batches = ipc.open_stream(raw)  # As `datasets` saves them.

    def read_batches(columns: list[str]) -> Iterator[Any]:
        for batch in batches:
            batch.validate(full=True)  # Damaged offsets would otherwise crash the process.
            for start in range(0, len(batch), _BATCH_ROWS):
                yield batch.select(columns).slice(start, _BATCH_ROWS)

    return reader.schema, read_batches


def _features(schema: Any) -> Any:
    """How `datasets` describes the columns, if it wrote the file."""
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        return json.loads(schema.metadata[b"huggingface"])["info"]["features"]
    return None


def _columns(present: list[str], name: str, fields: Sequence[Field]) -> list[str]:
    wanted = {find_key(present, "id")}
    for field in fields:
        column = find_key(present, field.name) or find_key(present, field.name.partition(".")[0])
        if column is None:
            raise JaxbartError(
                f"{name} has no column {field.name!r}; "
                f"choose one of {present!s:.300} with {field.flag}."
            )
        if present.count(column) > 1:
            raise JaxbartError(f"{name} has two columns named {column!r}; rename one.")
        wanted |= {column, find_key(present, field.class_name_key)}
    return [column for column in present if column in wanted or any(x.is_whole_row for x in fields)]
