"""The libraries that split text into ids, `tokenizers` and `sentencepiece`, behind one API."""

import json
import pickle
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol, Self

import tokenizers

from jaxbart.errors import JaxbartError
from jaxbart.tokenize.added_tokens import AddedToken
from jaxbart.tokenize.byte_tokens import BYTE_LETTERS, ByteGaps, fallback_byte

Description = dict[str, Any]  # The content of a `tokenizer.json`.
_HUGE_WORD = re.compile(r"(?<![A-Za-z0-9])([A-Za-z0-9]{1000})[A-Za-z0-9]+([A-Za-z0-9]{1000})")


class Splitter(Protocol):
    @property
    def size(self) -> int: ...

    def ids(self, text: str, special_tokens: bool) -> list[int]:
        """The text's ids alone. Control tokens in it are plain text unless `special_tokens`."""

    def text(self, ids: Sequence[int]) -> str: ...

    def pieces(self, ids: Sequence[int]) -> Iterator[str]:
        """What each id adds to the text, which is nothing in the middle of a character."""

    def missing_pieces(self, text: str, special_tokens: bool) -> set[str]:
        """What the vocabulary would need in order to spell the text with no unknown token."""

    def token(self, id: int) -> str | None: ...

    def token_id(self, token: str) -> int | None: ...

    def bytes_of(self, id: int) -> bytes | None:
        """What a token stands for, if the vocabulary spells it as bytes."""


class Compiled:
    """A `tokenizer.json`, ready to run. All that differs between 0.23 and 1.x is here.

    Building the model takes most of the time, so 0.23 takes it from `same_model`, if that is given.
    """

    def __init__(
        self, description: Description, *, special_tokens: bool, same_model: Self | None = None
    ) -> None:
        self._is_version_1 = hasattr(tokenizers.Tokenizer, "compile")
        self._gaps = ByteGaps(description, fills=self._is_version_1)
        model, lender = self._gaps.model, None if self._is_version_1 else same_model
        if lender:  # Until it is replaced, the model only has to number the added tokens.
            ids = {token["content"]: token["id"] for token in description["added_tokens"]}
            model = {"type": "WordLevel", "vocab": ids, "unk_token": ""}
        text = json.dumps(description | {"model": model, "padding": None, "truncation": None})
        try:
            library: Any = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # 0.23 raises a bare Exception.
            raise ValueError(str(error)) from None
        self._special_tokens = special_tokens
        if lender:
            library.model = lender.library.model
        if self._is_version_1:
            try:
                library = library.compile()
            except ValueError as error:
                raise JaxbartError(
                    f"tokenizers {tokenizers.__version__} refuses it ({error}); save it again, or "
                    "install tokenizers 0.23."
                ) from None
        else:
            library.encode_special_tokens = not special_tokens
        self.library: Any = library

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not self._is_version_1:  # It forgets this when it is pickled or copied.
            self.library.encode_special_tokens = not self._special_tokens

    def encode(self, *texts: str, wrapped: bool = False) -> Any:
        if not self._is_version_1:
            return self.library.encode(*texts, add_special_tokens=wrapped)
        return self.library.encode(
            texts if len(texts) > 1 else texts[0],
            add_special_tokens=wrapped,
            encode_special_tokens=not self._special_tokens,
        )

    def ids(self, text: str) -> list[int]:
        return self._gaps.without_stand_ins(list(self.encode(text).ids))

    @property
    def size(self) -> int:
        return self.library.get_vocab_size() - len(self._gaps.stand_ins)

    def token(self, id: int) -> str | None:
        return None if id in self._gaps.stand_ins else self.library.id_to_token(id)

    def token_id(self, token: str) -> int | None:
        return None if (id := self.library.token_to_id(token)) in self._gaps.stand_ins else id

    def text(self, ids: Sequence[int]) -> str:
        known = (
            [id for id in ids if id not in self._gaps.stand_ins] if self._gaps.stand_ins else ids
        )
        return self.library.decode(known, skip_special_tokens=False)

    def stream(self, ids: Sequence[int]) -> Iterator[str | None]:
        if self._is_version_1:
            return map(self.library.decode_stream().step, ids)
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=False)
        return (stream.step(self.library, id) for id in ids)


class DescribedSplitter:
    """Splits as a `tokenizer.json` describes."""

    def __init__(self, description: Description, control_ids: Collection[int]) -> None:
        # As bytes, it takes far less memory.
        self._stored, self._control_ids = pickle.dumps(description), control_ids
        self.plain = Compiled(_hide(description, control_ids), special_tokens=False)
        self._is_byte_level = "ByteLevel" in json.dumps(description.get("pre_tokenizer"))
        # WordPiece calls a long word unknown whatever is in it, so its middle need not be read.
        self._skips_huge_words = (
            (description.get("pre_tokenizer") or {}).get("type") == "BertPreTokenizer"
            and description["model"].get("max_input_chars_per_word", 2000) < 2000
            and not any(token["content"].isalnum() for token in description["added_tokens"])
        )

    @property
    def description(self) -> Description:
        return pickle.loads(self._stored)

    @cached_property
    def _special(self) -> Compiled:
        return Compiled(self.description, special_tokens=True)

    @property
    def size(self) -> int:
        return self.plain.size

    def ids(self, text: str, special_tokens: bool) -> list[int]:
        if self._skips_huge_words and len(text) > 2000:
            text = _HUGE_WORD.sub(r"\1\2", text)
        return (self._special if special_tokens else self.plain).ids(text)

    def text(self, ids: Sequence[int]) -> str:
        return self._reader(ids).text(ids)

    def pieces(self, ids: Sequence[int]) -> Iterator[str]:
        return (piece or "" for piece in self._reader(ids).stream(ids))

    def missing_pieces(self, text: str, special_tokens: bool) -> set[str]:
        description = self.description
        model = description["model"]
        if model.get("byte_fallback") or self._is_byte_level:
            return set()
        ids = Compiled(
            _as_bytes(description, self._control_ids), special_tokens=special_tokens
        ).ids(text)
        characters = set(bytes(id for id in ids if id < 256).decode())
        missing = {x for x in characters if self.token_id(x) is None}
        # WordPiece has another token for a character that continues a word.
        return missing | {(model.get("continuing_subword_prefix") or "") + x for x in missing}

    def token(self, id: int) -> str | None:
        return self._reader([id]).token(id)

    def token_id(self, token: str) -> int | None:
        return self.plain.token_id(token)

    def bytes_of(self, id: int) -> bytes | None:
        token = self.token(id) or ""
        if self._is_byte_level and all(x in BYTE_LETTERS for x in token):
            return bytes(map(BYTE_LETTERS.__getitem__, token))
        return fallback_byte(token)

    def with_aliases(self, aliases: Mapping[str, str]) -> Callable[[str], list[int]]:
        """A function that reads each added token's alias as that token, and no control token."""
        description = _hide(stored := self.description, self._control_ids)
        tokens = [token for token in stored["added_tokens"] if token["content"] in aliases]
        description["added_tokens"] += [
            token | {"content": aliases[token["content"]], "id": id, "special": False}
            for id, token in enumerate(tokens, self.size)
        ]
        compiled = Compiled(description, special_tokens=False, same_model=self.plain)
        ids = {compiled.token_id(aliases[x["content"]]): x["id"] for x in tokens}
        return lambda text: [ids.get(id, id) for id in compiled.ids(text)]

    def _reader(self, ids: Sequence[int]) -> Compiled:
        return self._special if any(id in self._control_ids for id in ids) else self.plain


def _hide(description: Description, control_ids: Collection[int]) -> Description:
    """The same tokenizer, but unable to find those tokens in a text."""
    model = description["model"]
    added = [x | {"special": x["id"] in control_ids} for x in description["added_tokens"]]
    if isinstance(pieces := model["vocab"], list):
        # A unigram model would find `</s>` as it finds any piece, so misspell it.
        pieces = [[f" {x[0]}", x[1]] if id in control_ids else x for id, x in enumerate(pieces)]
        added = [x for x in added if not x["special"] or x["id"] >= len(pieces)]
    return description | {"added_tokens": added, "model": model | {"vocab": pieces}}


def _as_bytes(description: Description, control_ids: Collection[int]) -> Description:
    """A tokenizer whose ids below 256 are the bytes of the text, as it is after normalising.

    That text is what the vocabulary must spell, and `tokenizers` 1.x has no other way to give it.
    """
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    added = [
        x | {"id": id, "special": x["id"] in control_ids}
        for id, x in enumerate(description["added_tokens"], len(vocabulary))
    ]
    model = {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True}
    return description | {"model": model, "added_tokens": added, "post_processor": None}


class SentencePieceSplitter:
    """Marian's and M2M100's way: SentencePiece splits, and `vocab.json` numbers the pieces."""

    def __init__(
        self,
        model: bytes,
        vocabulary: Mapping[str, int],
        added: Mapping[str, AddedToken],
        unknown: str,
        *,
        is_marian: bool,
    ) -> None:
        import sentencepiece  # Late, since few models need it.

        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self._ids = {**vocabulary, **{x: y.id for x, y in added.items() if y.id is not None}}
        self._tokens = {id: token for token, id in self._ids.items()}
        self._unknown, self._is_marian = self._ids[unknown], is_marian
        self._specials = {token.content for token in added.values() if token.special}
        self._added = {
            True: _any_of(list(added.values())),
            False: _any_of([token for token in added.values() if not token.special]),
        }

    @property
    def size(self) -> int:
        return max(self._tokens) + 1

    def ids(self, text: str, special_tokens: bool) -> list[int]:
        return [self._ids.get(x, self._unknown) for x in self._tokens_of(text, special_tokens)]

    def text(self, ids: Sequence[int]) -> str:
        text, pieces = "", list[str]()
        for token in filter(None, map(self.token, ids)):
            if token == self._tokens[self._unknown]:
                pieces += token  # Letter by letter, or SentencePiece would put spaces around it.
            elif token in self._specials:
                text += self._processor.decode_pieces(pieces) + token + " " * self._is_marian
                pieces = []
            else:
                pieces.append(token)
        return (text + self._processor.decode_pieces(pieces)).replace("▁", " ").strip()

    def pieces(self, ids: Sequence[int]) -> Iterator[str]:
        return (self._tokens.get(id, "").replace("▁", " ") for id in ids)

    def missing_pieces(self, text: str, special_tokens: bool) -> set[str]:
        """SentencePiece gives a run of characters that it does not know as a single piece."""
        missing, processor = set[str](), self._processor
        for token in set(self._tokens_of(text, special_tokens)):
            if token not in self._ids:
                is_run = processor.is_unknown(processor.piece_to_id(token))
                missing.update(token if is_run else [token])
        return missing

    def token(self, id: int) -> str | None:
        return self._tokens.get(id)

    def token_id(self, token: str) -> int | None:
        return self._ids.get(token)

    def bytes_of(self, id: int) -> bytes | None:
        return fallback_byte(self.token(id) or "")

    def _tokens_of(self, text: str, special_tokens: bool) -> list[str]:
        tokens, start = list[str](), 0
        for match in self._added[special_tokens].finditer(text):
            tokens += [*self._split(text[start : match.start()]), match[match.lastindex or 0]]
            start = match.end()
        return tokens + self._split(text[start:])

    def _split(self, text: str) -> list[str]:
        # Marian's multilingual models expect the target's code, such as >>fr<<, first.
        code = self._is_marian and re.match(r">>.*?<<", text, re.DOTALL)
        pieces = self._processor.encode(text[code.end() :] if code else text, out_type=str)
        return [code[0], *pieces] if code else pieces


def _any_of(tokens: Sequence[AddedToken]) -> re.Pattern[str]:
    """Matches the longest of `tokens`, as its last group, with any space that it swallows."""

    def pattern(token: AddedToken) -> str:
        found = f"({re.escape(token.content)})"
        found = f"(?<![^ ]){found}(?![^ ])" if token.single_word else found
        return r"(?:(?<!\s)\s+)?" * token.lstrip + found + r"\s*" * token.rstrip

    longest_first = sorted(tokens, key=lambda token: -len(token.content))
    return re.compile("|".join(map(pattern, longest_first)) or "(?!)")
