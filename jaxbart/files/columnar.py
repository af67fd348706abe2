"""Rows of Parquet and Arrow files, a batch at a time."""

import itertools
from collections.abc import Iterator, Sequence
from typing import IO, Any

from jaxbart.errors import JaxbartError
from jaxbart.files.rows import Field, InputFormat, Row, find_key
from jaxbart.files.text import first_bytes

_BATCH_ROWS = 256
_ARROW_FILE, _ARROW_STREAM = b"ARROW1\0\0", b"\xff\xff\xff\xff"


def columnar_format(head: bytes) -> InputFormat | None:
    """The format that a file's first bytes announce, if any."""
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    return "arrow" if head.startswith((_ARROW_FILE, _ARROW_STREAM)) else None


def columnar_rows(
    raw: IO[bytes], name: str, fields: Sequence[Field], format: InputFormat
) -> Iterator[Row]:
    """Each row, with only the columns that hold `fields` and its id."""
    import pyarrow  # It would slow `--help`.

    batches = (_parquet_batches if format == "parquet" else _arrow_batches)(raw, name, fields)
    try:
        rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, row in enumerate(rows, 1):
            yield f"{name}, row {number}", row
    except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError, MemoryError) as error:
        cause = str(error).partition("\n")[0] or "a part of it is too large for memory"
        raise JaxbartError(
            f"{name} is not a whole {format.title()} file ({cause:.200}); "
            "download or save it again."
        ) from None


def _parquet_batches(raw: IO[bytes], name: str, fields: Sequence[Field]) -> Iterator[Any]:
    from pyarrow import parquet

    # With a buffer, even a row group is never in memory whole.
    file = parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
    columns = _columns(file.schema_arrow.names, name, fields)
    yield from file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)


def _arrow_batches(raw: IO[bytes], name: str, fields: Sequence[Field]) -> Iterator[Any]:
    from pyarrow import ipc

    if first_bytes(raw).startswith(_ARROW_FILE):
        reader = ipc.open_file(raw)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        reader = batches = ipc.open_stream(raw)  # As `datasets` saves them.
    columns = _columns(reader.schema.names, name, fields)
    for batch in batches:
        batch.validate(full=True)  # Damaged offsets would otherwise crash the process.
        for start in range(0, len(batch), _BATCH_ROWS):
            yield batch.select(columns).slice(start, _BATCH_ROWS)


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
        wanted.add(column)
    return [column for column in present if column in wanted]
