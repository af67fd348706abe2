"""Text to token ids and back."""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxbart.errors import JaxbartError
from jaxbart.tokenize.added_tokens import as_json
from jaxbart.tokenize.definition import Definition, clean_spaces, with_spaces
from jaxbart.tokenize.languages import Languages
from jaxbart.tokenize.new_pieces import with_pieces
from jaxbart.tokenize.splitters import Splitter
from jaxbart.tokenize.templates import Wrapped, fill_template, reframed

__all__ = ["MASKS", "Tokenizer", "Wrapped"]

MASKS = ("<mask>", "[MASK]")
_FRAMING_ROLES = ("bos_token", "eos_token", "pad_token", "cls_token", "sep_token")


class Tokenizer:
    """A checkpoint's tokenizer. Control tokens such as `</s>` in a text are read as plain text."""

    def __init__(self, definition: Definition, languages: Languages) -> None:
        self._definition, self._languages = definition, languages
        self._special_tokens = self._is_target = self._is_literal = False
        self._preceding: list[int] = []
        self._frame: tuple[int | None, Sequence[int]] | None = None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The token ids of `text`, with no limit on their number.

        Args:
            text: Any text.
            add_special_tokens: Whether to put the model's opening and closing tokens around it.
        """
        ids = self.text_ids(text)
        return self.wrap(ids).ids if add_special_tokens else ids

    def decode(self, ids: Sequence[int], *, partial: bool = False) -> str:
        """The text of token ids, without special tokens.

        The unknown token, such as `<unk>`, is kept: it stands where a character is missing.

        Args:
            ids: Token ids, as a list or an array.
            partial: Whether more ids will follow. Text that they could change is then held back.
        """
        if self._is_literal:
            known = (self.spellings[id] for id in ids if id < len(self.spellings))
            text = b"".join(known).decode(errors="replace")
            text = text.removeprefix(" " * self.drops_opening_space)
            return text.rstrip("\ufffd") if partial else text
        # SentencePiece begins the text after a line break with a space, as it begins any text.
        # Each line is decoded alone, which drops that space.
        blanks, text = self._definition.blank_tokens, ""
        shown = self._preceding + self._shown([int(id) for id in ids])
        for is_blank, run in itertools.groupby(shown, blanks.__contains__):
            part = list(run)
            text += "".join(blanks[id] for id in part) if is_blank else self._splitter.text(part)
        if self._preceding:
            text = text.removeprefix(self._splitter.text(self._preceding))
        if partial:
            text = text.rstrip("\ufffd")  # A character's bytes can span tokens.
        return clean_spaces(text, partial=partial) if self._definition.cleans_spaces else text

    def with_special_tokens(self) -> "Tokenizer":
        """A tokenizer that reads control tokens in a text as tokens, and keeps them in `decode`.

        Start, padding, closing and language tokens are still dropped from either end of a text.
        """
        changed = copy.copy(self)
        changed._special_tokens = True
        return changed

    def continuing(self) -> "Tokenizer":
        """A tokenizer that decodes what follows a prompt, and so keeps an opening space.

        SentencePiece's vocabularies, such as Llama's, drop the space that begins a text.
        """
        changed = copy.copy(self)
        changed._preceding = self.text_ids("a")
        return changed

    def literal(self) -> "Tokenizer":
        """A tokenizer that decodes exactly what the tokens spell, as a pattern saw it."""
        changed = copy.copy(self)
        changed._is_literal = True
        return changed

    @property
    def spellings(self) -> tuple[bytes, ...]:
        """What each token adds in the middle of a text. Special tokens add nothing."""
        return self._definition.spellings

    @property
    def drops_opening_space(self) -> bool:
        """Whether a text's first token may have a space that is no part of the text."""
        word = self._splitter.ids("a", False)
        has_space = b"".join(map(self.spellings.__getitem__, word)).startswith(b" ")
        return has_space and not (self._preceding or self._splitter.text(word).startswith(" "))

    def before_cleaning(self, text: str) -> set[str]:
        """What tokens may spell where a decoded text has `text`."""
        if not self._definition.cleans_spaces:
            return {text}
        return {text, with_spaces(text)} if clean_spaces(text, partial=False) == text else set()

    @property
    def languages(self) -> tuple[str, ...]:
        """The codes of the languages that the model has tokens for, if it has any."""
        return tuple(self._languages.ids)

    def for_languages(self, source: str | None = None, target: str | None = None) -> "Tokenizer":
        """A tokenizer that marks sources, and through `.target` targets, with their languages.

        Args:
            source: One of `languages`, or None to keep the present one. Marian takes none.
            target: Likewise.
        """
        languages, changed = self._languages, copy.copy(self)
        if source is not None and languages.ids and languages.option is None:
            raise JaxbartError("This model is told only the target language; leave out the source.")
        changed._languages = replace(
            languages,
            source=languages.source if source is None else languages.code(source),
            target=languages.target if target is None else languages.code(target),
        )
        return changed

    def for_options(self, options: Mapping[str, Any]) -> "Tokenizer":
        """If no target language is set, take the one that a model's decoding options force."""
        languages = self._languages
        forced = options.get(languages.option or "")
        code = next((code for code, id in languages.ids.items() if id == forced), None)
        return self.for_languages(target=languages.target or code)

    @property
    def source_language(self) -> str | None:
        return self._languages.source

    @property
    def target_language(self) -> str | None:
        return self._languages.target

    @property
    def trained_pair(self) -> tuple[str | None, str | None]:
        """The source and target languages that a Marian checkpoint says it was trained on."""
        named = map(self._definition.settings.get, ("source_lang", "target_lang"))
        source, target = (code if isinstance(code, str) else None for code in named)
        return source, target

    @property
    def target_options(self) -> dict[str, int]:
        """The decoding options that make the model write in the target language."""
        option, target = self._languages.option, self._languages.target
        return {option: self._languages.ids[target]} if option and target else {}

    @property
    def target(self) -> "Tokenizer":
        """The tokenizer of the texts that the decoder writes."""
        changed = copy.copy(self)
        changed._is_target = True
        return changed

    def framed(self, start: int | None, ends: Sequence[int]) -> "Tokenizer":
        """A tokenizer whose `wrap` leaves out a decoder's `start`, and closes with one of `ends`.

        Templates differ: T5Gemma's opens with the start token itself, and adds no EOS.
        """
        changed = copy.copy(self)
        changed._frame = (start, ends)
        return changed

    @property
    def size(self) -> int:
        return self._splitter.size

    @property
    def special_ids(self) -> list[int]:
        return sorted(self._definition.specials)

    @property
    def unknown_id(self) -> int | None:
        """The token that stands for text which the vocabulary cannot spell."""
        return self._definition.unknown_id

    @property
    def bos_id(self) -> int | None:
        return self._definition.role_ids.get("bos_token")

    @property
    def mask_id(self) -> int | None:
        if "<mask_2>" in self._definition.added:
            return None  # Pegasus writes out whole missing sentences, and fills no masks.
        spelt = (id for id, token in self._definition.specials.items() if token in MASKS)
        return self._definition.role_ids.get("mask_token", next(spelt, None))

    @property
    def sentinel_ids(self) -> list[int]:
        """The ids of T5's `<extra_id_0>`, `<extra_id_1>` and so on, if there are any."""
        # mT5 has them as pieces that begin a word.
        start = "▁" if self._splitter.token_id("<extra_id_0>") is None else ""
        found = (self._splitter.token_id(f"{start}<extra_id_{x}>") for x in itertools.count())
        return list(iter(found.__next__, None))

    @property
    def cuts_start(self) -> bool:
        """Whether the checkpoint asks for a long text to lose its beginning, and not its end."""
        return self._definition.cuts_start

    def text_ids(self, text: str, *, warn: bool = True) -> list[int]:
        """The token ids of the text alone. With `warn`, control tokens get their one warning."""
        if not isinstance(text, str):
            raise JaxbartError(f"The tokenizer takes one text, not {text!r:.40}.")
        _require_unicode(text)
        if warn and not self._special_tokens:
            self._definition.warn_of_control_tokens(text)
        return self._splitter.ids(text, self._special_tokens)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._definition.stored_chat_template)

    def chat_ids(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The prompt for the assistant's next turn, from the checkpoint's chat template.

        If the last message is the assistant's, the prompt ends inside it, so that it is continued.

        Args:
            messages: Each has a `role` and its `content`.
            variables: Further values that the template reads, such as `enable_thinking`.
        """
        template, variables = self._definition.chat_template, variables or {}
        text = template.text_of(messages, variables)
        _require_unicode(text)
        if not self._special_tokens:
            self._definition.warn_of_control_tokens(text)
        return template.ids(messages, variables, special_tokens=self._special_tokens)

    def answer_ids(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        """What the template writes for the assistant's last message, after its prompt."""
        template = self._definition.chat_template
        _require_unicode(template.text_of(messages))
        return template.answer_ids(messages, variables or {}, special_tokens=self._special_tokens)

    @property
    def end_of_turn(self) -> int | None:
        """The first control token after an answer's text, if the template writes any."""
        ids = self.answer_ids([{"role": x, "content": "a"} for x in ("user", "assistant")])
        controls = (self._definition.specials.keys() - {self.unknown_id}).__contains__
        after_text = itertools.takewhile(lambda id: "a" not in self.decode([id]), reversed(ids))
        return next(filter(controls, reversed(list(after_text))), None)

    def with_chat_template(self, template: str) -> "Tokenizer":
        changed, files = copy.copy(self), self._definition.files
        changed._definition = replace(
            self._definition, files={**files, "chat_template.jinja": template.encode()}
        )
        return changed

    def wrap(self, *texts: Sequence[int]) -> Wrapped:
        """Put the model's special tokens around the `text_ids` of one text or two."""
        language_id = self._languages.token_id(of_target=self._is_target)
        wrapped = fill_template(self._definition.templates[len(texts)], texts, language_id)
        return reframed(wrapped, len(texts[-1]), *self._frame) if self._frame else wrapped

    @property
    def opening(self) -> list[int]:
        """The special tokens that come before a text."""
        wrapped = self.wrap(())
        return wrapped.ids[: wrapped.last_start]

    def text_limit(self, window: int, texts: int = 1) -> int:
        """The maximum length of the texts, if with their special tokens they must fit `window`."""
        return window - len(self.wrap(*[()] * texts).ids)

    def pieces(self, ids: Sequence[int]) -> Iterator[str | None]:
        """What each id adds to the text: nothing within a character, and None if it is unknown."""
        specials, unknown = self._definition.specials, self._definition.unknown_id
        pieces = self._splitter.pieces([id for id in ids if id != unknown and id not in specials])
        return (None if id == unknown else specials.get(id) or next(pieces, "") for id in ids)

    def partial_bytes(self, id: int) -> bytes | None:
        """The token's own bytes, if they are not whole characters."""
        spelt = None if self.name(id) in self._definition.added else self._splitter.bytes_of(id)
        return spelt if spelt and "\ufffd" in spelt.decode(errors="replace") else None

    def missing_pieces(self, text: str) -> set[str]:
        """What the vocabulary would need in order to spell the text with no unknown token."""
        return self._splitter.missing_pieces(text, self._special_tokens)

    def name(self, id: int) -> str:
        """The token as the vocabulary spells it."""
        return self._definition.specials.get(id) or self._splitter.token(id) or f"<{id}>"

    def token_id(self, token: str) -> int | None:
        """The id of a token as the vocabulary spells it, or None if there is no such token."""
        added = self._definition.added.get(token)
        return added.id if added else self._splitter.token_id(token)

    def save(self, folder: Path) -> None:
        """Write the tokenizer's files into `folder`, which must exist."""
        for name, content in self.files().items():
            (folder / name).write_bytes(content)

    def files(self, added_tokens: Sequence[str] = ()) -> dict[str, bytes]:
        """The files that were read, with the class, the languages and any new tokens stated."""
        settings, languages = dict(self._definition.settings), self._languages
        if languages.option:
            settings |= {"src_lang": languages.source, "tgt_lang": languages.target}
        files = {**self._definition.files, "tokenizer_config.json": as_json(settings)}
        return self._definition.with_tokens(files, added_tokens) if added_tokens else files

    def files_with_pieces(self, pieces: Sequence[str]) -> dict[str, bytes]:
        """The `files`, with `pieces` as new entries of the vocabulary itself."""
        language_id = self._languages.token_id(of_target=False)
        return with_pieces(self._definition, self.files(), pieces, language_id)

    @property
    def _splitter(self) -> Splitter:
        return self._definition.target_splitter if self._is_target else self._definition.splitter

    def _shown(self, ids: list[int]) -> list[int]:
        if ids and not 0 <= min(ids) <= max(ids) < 2**31:
            wrong = min(ids) if min(ids) < 0 else max(ids)
            raise JaxbartError(f"{wrong} is not a token id; remove it before decoding.")
        if not self._special_tokens:
            return [
                id for id in ids if id == self.unknown_id or id not in self._definition.specials
            ]
        framing = {self._definition.role_ids.get(role) for role in _FRAMING_ROLES}
        framing |= {*self.wrap(()).ids, *self._languages.ids.values()}
        inner = [place for place, id in enumerate(ids) if id not in framing]
        return ids[inner[0] : inner[-1] + 1] if inner else []


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise JaxbartError(
            f"The text has half a Unicode surrogate pair at character {error.start}; remove it."
        ) from None
