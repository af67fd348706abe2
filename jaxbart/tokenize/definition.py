"""What a checkpoint's files say about its tokenizer, however the tokenizer is then used."""

import itertools
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from jaxbart.errors import JaxbartError
from jaxbart.tokenize.added_tokens import AddedToken, with_tokens_listed
from jaxbart.tokenize.splitters import Splitter
from jaxbart.tokenize.templates import Template

if TYPE_CHECKING:
    from jaxbart.tokenize.chat_template import ChatTemplate

# What `clean_up_tokenization_spaces` joins to the text before it, in this order.
_JOINED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


@dataclass(frozen=True, kw_only=True)
class Definition:
    splitter: Splitter
    target_splitter: Splitter  # Only Marian splits its targets in another way.
    templates: Mapping[int, Template]  # For one text and for two.
    added: Mapping[str, AddedToken]
    specials: Mapping[int, str]
    control_tokens: Sequence[str]  # Those that a warning points out in a text.
    role_ids: Mapping[str, int]  # By the keys of `tokenizer_config.json`, such as `eos_token`.
    unknown_id: int | None
    cleans_spaces: bool
    cuts_start: bool
    settings: Mapping[str, Any]  # The `tokenizer_config.json` to save.
    files: Mapping[str, bytes]
    warned_of: set[str] = field(default_factory=set)  # Shared, so that a model warns only once.

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.control_tokens)) or "(?!)")

    @cached_property
    def blank_tokens(self) -> dict[int | None, str]:
        """The added tokens that are white space, such as a line break, by id."""
        return {token.id: text for text, token in self.added.items() if text.isspace()}

    @cached_property
    def spellings(self) -> tuple[bytes, ...]:
        """What each token adds in the middle of a text. Special tokens add nothing."""
        splitter, word = self.splitter, self.splitter.ids("a", False)
        before = splitter.text(word)
        after = splitter.text(word * 2).removeprefix(before)

        def spelling(id: int) -> bytes:
            if id in self.specials or id == self.unknown_id or splitter.token(id) is None:
                return b""
            if own := self.blank_tokens.get(id, "").encode() or splitter.bytes_of(id):
                return own
            text = splitter.text([*word, id, *word])
            return text.removeprefix(before).removesuffix(after).encode()

        return tuple(map(spelling, range(splitter.size)))

    @property
    def stored_chat_template(self) -> object:
        stored = self.files.get("chat_template.jinja") or self.settings.get("chat_template")
        if isinstance(stored, list):  # Several, with their names.
            named = (x for x in stored if isinstance(x, dict) and x.get("name") == "default")
            return next(named, {}).get("template")
        return stored

    @cached_property
    def chat_template(self) -> "ChatTemplate":
        from jaxbart.tokenize.chat_template import ChatTemplate  # Late, since few need Jinja.

        if not self.stored_chat_template:
            raise JaxbartError(
                "This checkpoint has no chat template; give it a prompt in place of messages, or "
                "use a model such as HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        return ChatTemplate(self.stored_chat_template, self.splitter, self.specials, self.role_ids)

    def warn_of_control_tokens(self, text: str) -> None:
        if not self.warned_of and (found := self._control_pattern.search(text)):
            self.warned_of.add(found[0])
            warnings.warn(
                f"A text contains the control token {found[0]}, which was read as plain text. To "
                "read such tokens as tokens, pass special_tokens=True (--special-tokens).",
                stacklevel=3,
            )

    def with_tokens(self, files: Mapping[str, bytes], tokens: Sequence[str]) -> dict[str, bytes]:
        """This tokenizer's `files`, changed so that `tokens` are added after those it has."""
        added, free = dict(self.added), itertools.count(self.splitter.size)
        for text in tokens:
            if text not in added:
                id = self.splitter.token_id(text)
                id = next(free) if id is None else id
                added[text] = AddedToken(text, id, special=False, normalized=not text.isspace())
        return with_tokens_listed(files, added.values())


def clean_spaces(text: str, *, partial: bool) -> str:
    """Join punctuation and endings to their words. A `partial` text loses what is not settled."""
    if partial:  # A space may yet be removed, until three characters follow it.
        settled = re.match(r".*[^ ]{3}", text, re.DOTALL)
        text = settled[0] if settled else ""
    for joined in _JOINED:
        text = text.replace(joined, joined.strip())
    return text


def with_spaces(text: str) -> str:
    """With the spaces that `clean_spaces` may have removed."""
    endings = "|".join(re.escape(joined.strip()) for joined in _JOINED if joined[-1] != " ")
    return re.sub(f"(?<! )(?={endings})", " ", text)
