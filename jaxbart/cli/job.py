"""Run a generation command: check every input, then print results as they become ready."""

import itertools
import json
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from jaxbart.cli.display import print_results, print_stream
from jaxbart.config import Precision
from jaxbart.errors import JaxbartError
from jaxbart.host import compiled_code_folder
from jaxbart.text.records import read_records

if TYPE_CHECKING:
    from jaxbart.tasks.model import Model
    from jaxbart.tasks.sources import Long


def run_job(
    *,
    files: list[str],
    field: str,
    long: "Long",
    format: str,
    log_probs: bool,
    stream: bool,
    model: str,
    precision: Precision,
    batch_size: int,
    revision: str | None = None,
    **options: Any,
) -> None:
    if stream and format != "text":
        raise JaxbartError("--stream prints plain text; leave out --format jsonl.")
    if log_probs and format != "jsonl":
        raise JaxbartError("--log-probs needs --format jsonl.")
    records = itertools.chain.from_iterable(read_records(path, field) for path in files)
    with _spooled(records) as (texts, count):
        loaded = _load(model, precision, revision)
        tokenized = (
            (loaded.tokenize(text, long=long, name=place), id) for text, place, id in texts
        )
        with _spooled(tokenized) as (inputs, _):
            if stream:
                for ids, _ in inputs:
                    print_stream(loaded.stream(ids, **options))
                return
            sources, labels = itertools.tee(inputs)
            results = loaded.iter_generate(
                (ids for ids, _ in sources), batch_size=batch_size, **options
            )
            labelled = zip(results, (id for _, id in labels), strict=True)
            print_results(labelled, count, as_jsonl=format == "jsonl", log_probs=log_probs)


@contextmanager
def _spooled(rows: Iterable[Any]) -> Iterator[tuple[Iterator[Any], int]]:
    """Run through `rows` now, so that a bad one fails early, and replay them from disk."""
    with tempfile.TemporaryFile("w+", encoding="ascii") as spool:
        count = 0
        for row in rows:
            print(json.dumps(row), file=spool)
            count += 1
        spool.seek(0)
        yield map(json.loads, spool), count


def _load(name: str, precision: Precision, revision: str | None) -> "Model":
    import jax

    from jaxbart.tasks.model import load

    try:
        if not jax.config.jax_compilation_cache_dir:
            jax.config.update("jax_compilation_cache_dir", str(compiled_code_folder() / "programs"))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    except OSError as error:
        message = f"Compiled programs will not be kept ({error}); set JAXBART_CACHE to a folder."
        warnings.warn(message, stacklevel=1)
    return load(name, precision=precision, revision=revision)
