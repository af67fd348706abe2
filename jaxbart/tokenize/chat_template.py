"""A checkpoint's chat template, rendered as `transformers` does, with messages kept as text.

Control tokens such as `<|im_end|>` count only where the template writes them. Those in a message
are hidden while it is rendered, and the template's own then get aliases that no text can contain.
"""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, meta

from jaxbart.errors import JaxbartError, require, suggestion
from jaxbart.tokenize.continuations import continuation
from jaxbart.tokenize.sandbox import Sandbox, plain_data
from jaxbart.tokenize.splitters import DescribedSplitter

Message = Mapping[str, Any]
# `transformers` marks the assistant's text with this tag for training. It renders as its content.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")
_GIVEN_BY_US = ("messages", "add_generation_prompt")
_REASONING = ("reasoning_content", "thinking", "reasoning")  # Templates read the first two.


_NO_ANSWER = (
    "The chat template leaves out the assistant's text, so the answers cannot be found; mend it, "
    "or give each prompt and completion as text."
)


class ChatTemplate:
    def __init__(
        self,
        stored: object,
        splitter: object,
        specials: Mapping[int, str],
        roles: Mapping[str, int],
    ) -> None:
        """`specials` are the control tokens by id, and `roles` the ids of such as `bos_token`."""
        functions = {"raise_exception": _refuse, "strftime_now": _strftime_now}
        self._sandbox = Sandbox({"tojson": _to_json}, functions)
        require(isinstance(stored, str | bytes), "chat_template", stored, "text")
        try:
            source = _decoded(stored) if isinstance(stored, bytes) else str(stored)
            source = _GENERATION_TAG.sub(lambda x: x[1] + ("endif" if x[2] else "if true"), source)
            self._template = self._sandbox.from_string(self._sandbox.parse(source))
            self._variables = meta.find_undeclared_variables(self._sandbox.parse(source))
        except (TemplateError, RecursionError, UnicodeError) as error:
            raise JaxbartError(f"The chat template is damaged ({error}); fix it.") from None
        if not isinstance(splitter, DescribedSplitter):
            raise JaxbartError("jaxbart has no chat for Marian's and M2M100's tokenizers.")

        self._tokens = {role: specials[id] for role, id in roles.items()}
        self._nonce = f"{secrets.randbelow(10**30):030}"  # Digits pass through any filter.
        self._aliases = {token: f"\ufdd0{self._nonce}{id}\ufdd1" for id, token in specials.items()}
        self._controls = _any_of(sorted(self._aliases, key=len, reverse=True))
        self._beginnings = _any_of(sorted({token[0] for token in self._aliases}))
        self._to_ids = splitter.with_aliases(self._aliases)

    def ids(
        self, messages: Sequence[Message], variables: Mapping[str, Any], *, special_tokens: bool
    ) -> list[int]:
        """The prompt for the assistant's next turn, or for the rest of its last message.

        Args:
            messages: each has a `role` and its `content`.
            variables: further values that the template reads, such as `enable_thinking`.
            special_tokens: whether control tokens in the messages count too.
        """
        messages = list(map(normalized, messages))
        ending = f"\ufdd2{self._nonce} "  # The space shows whether the template trims a message.
        if is_continued := bool(messages) and messages[-1].get("role") == "assistant":
            holds = isinstance(messages[-1].get("content"), str)
            require(holds, "The assistant's last message", messages[-1], "text to continue")
            messages[-1] = {**messages[-1], "content": messages[-1]["content"] + ending}
        text = self._text(messages, variables, special_tokens, asks=not is_continued)
        return self._ids_of(_up_to(text, ending) if is_continued else text)

    def answer_ids(
        self, messages: Sequence[Message], variables: Mapping[str, Any], *, special_tokens: bool
    ) -> list[int]:
        """What follows the prompt for the last message, if the assistant writes that message."""
        *before, last = map(normalized, messages)
        prompt = self._text(before, variables, special_tokens, asks=True)
        whole = self._text([*before, last], variables, special_tokens, asks=False)
        # The mark shows where the answer's own text is, since the prompt need not lead up to it.
        mark = f"\ufdd2{self._nonce}"
        marked = [*before, {**last, "content": last.get("content", "") + mark}]
        if last.get("content") and mark not in self._text(
            marked, variables, special_tokens, asks=False
        ):
            raise JaxbartError(_NO_ANSWER)
        if whole.startswith(prompt):
            return continuation(self._ids_of, prompt, whole.removeprefix(prompt))
        marked[-1]["content"] = mark + last.get("content", "")
        _, found, answer = self._text(marked, variables, special_tokens, asks=False).partition(mark)
        if not found:
            raise JaxbartError(_NO_ANSWER)
        return continuation(self._ids_of, prompt, answer)

    def _text(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        special_tokens: bool,
        *,
        asks: bool,
    ) -> str:
        known = sorted(self._variables.difference(_GIVEN_BY_US))
        for name in variables.keys() - known:
            raise JaxbartError(
                f"The chat template has no variable {name} to set.{suggestion(str(name), known)}"
            )
        values = {**plain_data(variables), "messages": messages, "add_generation_prompt": asks}
        if special_tokens:
            return self._render(values)
        # A template could join a control token from pieces of text. So its output is checked
        # against that for messages in which no control token can even begin.
        text, safe = (
            self._render(self._hidden(values, x)) for x in (self._controls, self._beginnings)
        )
        return text if self._controls.findall(text) == self._controls.findall(safe) else safe

    def _ids_of(self, text: str) -> list[int]:
        text = self._controls.sub(lambda found: self._aliases[found[0]], text)
        text = re.sub(rf"#{self._nonce}(\d{{7}})", lambda found: chr(int(found[1])), text)
        return self._to_ids(text)

    @staticmethod
    def text_of(*values: Any) -> str:
        """All the text in messages or variables."""
        return json.dumps(
            plain_data(values), ensure_ascii=False, skipkeys=True, default=lambda _: 0
        )

    def _render(self, values: Mapping[str, Any]) -> str:
        usual = {"tools": None, "documents": None}
        try:
            return self._sandbox.render(self._template, {**self._tokens, **usual, **values})
        except Exception as error:  # A template is a program, and can fail in any way.
            raise JaxbartError(f"The chat template refuses these messages: {error}") from None

    def _hidden(self, value: Any, pattern: re.Pattern[str]) -> Any:
        """`value`, with the first character of each match in its texts written as a number."""
        if isinstance(value, str):
            return pattern.sub(lambda x: f"#{self._nonce}{ord(x[0][0]):07}{x[0][1:]}", value)
        if isinstance(value, Mapping):
            return {self._hidden(k, pattern): self._hidden(x, pattern) for k, x in value.items()}
        if isinstance(value, list | tuple):
            return [self._hidden(x, pattern) for x in value]
        return value


def normalized(message: Any) -> Any:
    """A message as templates expect it: with no empty keys, and with reasoning where they look."""
    if not isinstance(plain := plain_data(message), dict):
        return message
    plain = {key: x for key, x in plain.items() if x is not None}
    if isinstance(calls := plain.get("tool_calls"), list | tuple) and not calls:
        del plain["tool_calls"]
    for reasoning in (plain[key] for key in _REASONING if key in plain):
        return {"thinking": reasoning, **plain, "reasoning_content": reasoning}
    return plain


def _up_to(text: str, ending: str) -> str:
    before, found, after = text.rpartition(ending.rstrip())
    if not found:
        raise JaxbartError(
            "The chat template leaves out the assistant's last message, so it cannot be continued; "
            "end the conversation with the user's."
        )
    return before if after.startswith(" ") else before.rstrip()


def _strftime_now(form: str) -> str:
    return datetime.now().strftime(form)


def _decoded(content: bytes) -> str:
    return content.decode(json.detect_encoding(content))  # By its byte-order mark, if it has one.


def _any_of(texts: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)) or "(?!)")


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter would escape HTML."""
    allowed = {name: layout[name] for name in layout.keys() & {"indent", "separators", "sort_keys"}}
    return json.dumps(value, ensure_ascii=ensure_ascii, **allowed)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
