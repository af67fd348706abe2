"""Text to ids and back, through `tokenizers`. Special tokens in users' text stay text."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from jaxbart.errors import JaxbartError

MASKS = ("<mask>", "[MASK]")


class Wrapped(NamedTuple):
    """One text's ids, or a pair's, with the special tokens that the model expects around them."""

    ids: list[int]
    types: list[int]
    last_start: int  # Where the last of the texts begins.


class Tokenizer:
    def __init__(
        self, description: str, files: Mapping[str, bytes], target: "Tokenizer | None" = None
    ) -> None:
        """`description` is the content of a `tokenizer.json`, and `files` are what `save` writes.

        Marian splits its targets with a tokenizer of their own.
        """
        self.target, self._files = target or self, files
        specials = None
        if '"unk_id"' in description:
            description, specials = _hide_special_pieces(json.loads(description))
        self._tokenizer = tokenizers.Tokenizer.from_str(description)
        self._tokenizer.encode_special_tokens = True
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        added = self._tokenizer.get_added_tokens_decoder()
        self._specials = specials or {id: x.content for id, x in added.items() if x.special}

    @property
    def size(self) -> int:
        return self._tokenizer.get_vocab_size()

    @property
    def special_ids(self) -> list[int]:
        return sorted(self._specials)

    @property
    def mask_id(self) -> int | None:
        return next((id for id, token in self._specials.items() if token in MASKS), None)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise JaxbartError(
                f"The text has half a Unicode surrogate pair at character {error.start}; remove it."
            ) from None
        return list(self._encode(text, add_special_tokens).ids)

    def words(self, text: str) -> list[int]:
        """The ids of the text alone."""
        return self.encode(text, add_special_tokens=False)

    def wrap(self, *texts: Sequence[int]) -> Wrapped:
        """Add special tokens to the `words` of one text or two."""
        ids, types, last_start = list[int](), list[int](), 0
        waiting = iter(texts)
        for id, kind in self._templates[len(texts)]:
            last_start = len(ids) if id is None else last_start
            ids += next(waiting) if id is None else [id]
            types += [kind] * (len(ids) - len(types))
        return Wrapped(ids, types, last_start)

    def room(self, window: int, texts: int = 1) -> int:
        """How much of `window` the special tokens leave."""
        return window - len(self._templates[texts]) + texts

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode([id for id in ids if id not in self._specials])

    def pieces(self, ids: Sequence[int]) -> Iterator[str | None]:
        """What each id adds to the text: nothing within a character, and None if it is special."""
        stream = tokenizers.decoders.DecodeStream()
        return (
            None if id in self._specials else stream.step(self._tokenizer, id) or "" for id in ids
        )

    def name(self, id: int) -> str:
        """The token as the vocabulary spells it."""
        return self._specials.get(id) or self._tokenizer.id_to_token(id) or f"<{id}>"

    def save(self, folder: Path) -> None:
        for name, content in self._files.items():
            (folder / name).write_bytes(content)

    def _encode(self, text: str | tuple[str, ...], add_special_tokens: bool) -> tokenizers.Encoding:
        texts = [text] if isinstance(text, str) else text
        return self._tokenizer.encode(*texts, add_special_tokens=add_special_tokens)

    @cached_property
    def _templates(self) -> dict[int, list[tuple[int | None, int]]]:
        """Each id and type for one text and for two, with None where a text goes."""
        probe, templates = self.words("a"), {}
        for count, texts in ((1, "a"), (2, ("a", "a"))):
            encoding = self._encode(texts, add_special_tokens=True)
            templates[count] = [
                (None if id == probe[-1] else id, kind)
                for id, kind in zip(encoding.ids, encoding.type_ids, strict=True)
                if id not in probe[:-1]
            ]
        return templates


def _hide_special_pieces(description: dict[str, Any]) -> tuple[str, dict[int, str]]:
    """A unigram model would find `</s>` in a text as it finds any piece, so misspell it."""
    added = description["added_tokens"]
    specials = {token["id"]: token["content"] for token in added if token["special"]}
    # T5's sentinels are the exception: users type them to mark a gap.
    hidden = {id for id, token in specials.items() if not token.startswith("<extra_id_")}
    for id, piece in enumerate(description["model"]["vocab"]):
        piece[0] = f" {piece[0]}" if id in hidden else piece[0]
    description["added_tokens"] = [x | {"special": False} for x in added if x["id"] not in hidden]
    return json.dumps(description), specials
