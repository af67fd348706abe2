"""The two ways in which a vocabulary spells bytes: as letters, or as tokens such as `<0x0A>`."""

import itertools
import re
from typing import Any

# GPT-2's letters: a printable byte is itself, and the others count on from U+0100.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
BYTE_LETTERS = {chr(byte): byte for byte in _PRINTABLE}
BYTE_LETTERS |= {chr(x): byte for x, byte in enumerate(sorted({*range(256)} - _PRINTABLE), 0x100)}
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


def fallback_byte(token: str) -> bytes | None:
    return bytes.fromhex(token[3:5]) if re.fullmatch("<0x[0-9A-F]{2}>", token) else None


class ByteGaps:
    """The byte tokens that a BPE vocabulary lacks, as Gemma's lacks `<0x09>`.

    `tokenizers` 1.x refuses such a vocabulary. So with `fills`, the `model` has `stand_ins` for
    them, and a character that needs one is unknown, as it is in 0.23.
    """

    def __init__(self, description: dict[str, Any], *, fills: bool) -> None:
        self.model = model = description["model"]
        self.stand_ins = range(0)
        falls_back = fills and model.get("byte_fallback") and isinstance(model["vocab"], dict)
        if falls_back and (missing := [x for x in _BYTE_TOKENS if x not in model["vocab"]]):
            # The library numbers added tokens on from the vocabulary, unless they are in it.
            added = {token["content"]: token["id"] for token in description["added_tokens"]}
            first = max([*added.values(), *model["vocab"].values()]) + 1
            self.stand_ins = range(first, first + len(missing))
            ids = added | model["vocab"] | dict(zip(missing, self.stand_ins, strict=True))
            self.model = model | {"vocab": ids}
            self._continuing = {ids[token] for token in _BYTE_TOKENS[0x80:0xC0]}
            self._unknown = [ids[model["unk_token"]]] if model.get("unk_token") else []

    def without_stand_ins(self, ids: list[int]) -> list[int]:
        if not self.stand_ins or max(ids, default=0) < self.stand_ins.start:
            return ids
        starts = [place for place, id in enumerate(ids) if id not in self._continuing]
        characters = (ids[start:end] for start, end in itertools.pairwise([*starts, len(ids)]))
        found = list[int]()
        for is_unknown, run in itertools.groupby(characters, lambda x: max(x) in self.stand_ins):
            if is_unknown:
                found += self._unknown * (1 if self.model.get("fuse_unk") else len(list(run)))
            else:
                found += itertools.chain.from_iterable(run)
        return found
