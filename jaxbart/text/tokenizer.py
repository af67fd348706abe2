"""Byte-level BPE through `tokenizers`. Special tokens in users' text stay text."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from jaxbart.errors import JaxbartError


class Tokenizer:
    def __init__(self, description: str) -> None:
        """`description` is the content of a `tokenizer.json`."""
        self._tokenizer = tokenizers.Tokenizer.from_str(description).compile()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise JaxbartError(
                f"The text has half a Unicode surrogate pair at character {error.start}; remove it."
            ) from None
        encoding = self._tokenizer.encode(
            text,
            add_special_tokens=add_special_tokens,
            encode_special_tokens=True,
            padding=None,
            truncation=None,
        )
        return list(encoding.ids)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True)


def read_tokenizer(folder: Path) -> Tokenizer | None:
    """The folder's `tokenizer.json`, or its older `vocab.json` and `merges.txt`, if it has any."""
    whole, vocabulary = folder / "tokenizer.json", folder / "vocab.json"
    try:
        if whole.exists():
            return Tokenizer(whole.read_text("utf-8-sig"))
        if vocabulary.exists():
            return Tokenizer(json.dumps(_describe_bart_bpe(vocabulary, folder / "merges.txt")))
    except (ValueError, KeyError, TypeError, OSError) as error:
        raise JaxbartError(
            f"The tokenizer in {folder} is damaged ({error}); download or save it again."
        ) from None
    return None


def _describe_bart_bpe(vocabulary_file: Path, merges_file: Path) -> dict[str, Any]:
    vocabulary = json.loads(vocabulary_file.read_text("utf-8-sig"))
    lines = merges_file.read_text("utf-8-sig").split("\n")
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    ends = {"cls": ["<s>", vocabulary["<s>"]], "sep": ["</s>", vocabulary["</s>"]]}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": vocabulary[token], "content": token, "special": True, **flags}
            for token in ("<s>", "<pad>", "</s>", "<unk>", "<mask>")
            if token in vocabulary
        ],
        "pre_tokenizer": byte_level,
        "post_processor": {**byte_level, "type": "RobertaProcessing", **ends},
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }
