"""Turn one input into ids that the model can take, or say why it cannot."""

import warnings
from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np

from jaxbart.config import Config
from jaxbart.errors import JaxbartError, TruncationWarning, is_integer, require_choice
from jaxbart.functional.checks import check_ids
from jaxbart.text.tokenizer import Tokenizer

Source = str | Sequence[int]
Long = Literal["error", "truncate"]


def source_ids(
    source: Source, name: str, tokenizer: Tokenizer, config: Config, long: Long
) -> list[int]:
    """`name` says which input this is, in errors and warnings."""
    require_choice("long", long, get_args(Long))
    if isinstance(source, str):
        if not source.strip():
            raise JaxbartError(f"{name} is empty; give it some text, or remove it.")
        try:
            ids = tokenizer.encode(source)
        except JaxbartError as error:
            raise JaxbartError(f"{name}: {error}") from None
    else:
        listed: Any = source.tolist() if hasattr(source, "tolist") else source
        if not (isinstance(listed, list | tuple) and all(map(is_integer, listed))):
            raise JaxbartError(f"{name} must be text or a list of token ids, not {source!r:.40}.")
        ids = list(listed)

    window = config.max_position_embeddings
    if len(ids) > window:
        if long == "error":
            raise JaxbartError(
                f"{name} has {len(ids):,} tokens, and the model reads at most {window:,}; shorten "
                'it, or keep its beginning with --long truncate (in Python, long="truncate").'
            )
        message = f"{name}: cut the last {len(ids) - window:,} of {len(ids):,} tokens."
        warnings.warn(message, TruncationWarning, stacklevel=2)
        ids = ids[: window - 1] + ids[-1:]  # The model expects its closing token.
    check_ids(np.asarray(ids), config, name)
    return ids
