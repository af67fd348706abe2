"""What the objectives share whose rows have a prompt and answers, as text or as messages."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from jaxbart.decoding.options import as_ids
from jaxbart.engine.examples import Example, as_alternatives, teacher_forced
from jaxbart.errors import JaxbartError, blamed_on, require
from jaxbart.files.records import Record
from jaxbart.files.rows import Field, field_or_default, find_key
from jaxbart.hub.checkpoint import Checkpoint, require_tokenizer
from jaxbart.tasks.base.runtime import Runtime
from jaxbart.tasks.chat import REPLY_TOKENS, checked_messages
from jaxbart.tasks.generation import Generation
from jaxbart.tokenize.continuations import continuation
from jaxbart.training.objectives.base import BOTH_SIDES, Objective
from jaxbart.training.recipe import Recipe

_PLAIN_TEMPLATE = """{{ bos_token }}{% for message in messages %}
{{ message.role | capitalize }}: {{ message.content }}
{{- eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}
{{- 'Assistant:' if add_generation_prompt }}"""


class Turn(NamedTuple):
    """A prompt as the model will later see it, and an answer with the token that ends it."""

    prompt: list[int]
    answer: list[int]


class Prompted(Objective):
    """Its rows have a `prompt`, and the `answers`. Each is text or a list of messages."""

    shapes, always_ends = (("decoder",), BOTH_SIDES), True
    answers: tuple[str, ...] = ()

    @classmethod
    def fields(cls, recipe: Recipe) -> list[Field]:
        given = [(recipe.target_field, "--target-field"), (recipe.pair_field, "--pair-field")]
        named = [
            ("prompt", (recipe.source_field, "--source-field")),
            *zip(cls.answers, given, strict=False),
        ]
        fields = [field_or_default(x, name, flag, is_text=False) for name, (x, flag) in named]
        return [*fields, fields[0]._replace(is_whole_row=True)]

    @classmethod
    def texts(cls, recipe: Recipe, records: Iterable[Record]) -> Iterator[str]:
        yield f"{recipe.source_prefix} System: User: Assistant:"
        yield from (text for x in records for value in x.values[:-1] for text in texts_in(value))

    @classmethod
    def targets(cls, records: Iterable[Record]) -> Iterator[str]:
        values = (value for x in records for value in x.values[1:-1])
        return (text for value in values for text in texts_in(value, "assistant"))

    @classmethod
    def adapt(cls, recipe: Recipe, model: Checkpoint) -> Checkpoint:
        """For rows of messages, the model gets a template, and stops where that ends a turn."""
        if all(isinstance(x, str) for row in cls.training_records(recipe) for x in row.values[:-1]):
            return model
        tokenizer, options = require_tokenizer(model.tokenizer), model.settings.options
        if not tokenizer.has_chat_template:
            logging.getLogger("jaxbart").info(
                "The model has no chat template, so it gets a plain one."
            )
            tokenizer = tokenizer.with_chat_template(_PLAIN_TEMPLATE)
        ends = as_ids(options.get("eos_token_id"))
        end = None if model.settings.config.has_encoder else tokenizer.end_of_turn
        if end not in (None, *ends):
            options = options | {"eos_token_id": [*ends, end]}
        return replace(
            model, tokenizer=tokenizer, settings=replace(model.settings, options=options)
        )

    def prompt_ids(self, prompt: Any, row: Mapping[str, Any]) -> list[int]:
        """The ids that `generate` reads for a text, or `chat` for messages."""
        if isinstance(prompt, str):
            ids = self.tokenizer.text_ids(self.recipe.source_prefix + prompt)
            return self.tokenizer.wrap(ids).ids
        return self.tokenizer.chat_ids(self._messages(prompt, "user"), _variables(row))

    def turns(self, prompt: Any, answer: Any, row: Mapping[str, Any]) -> list[Turn]:
        """One for each message of the assistant's in `answer`, or one for two texts."""
        if isinstance(prompt, str) and isinstance(answer, str):
            ids, answer = self.prompt_ids(prompt, row), self._without_eos(answer)
            if self.config.has_encoder:
                return [Turn(ids, self._target(answer))]
            text = self.recipe.source_prefix + prompt
            return [Turn(ids, [*continuation(self.tokenizer.text_ids, text, answer), self.ends[0]])]
        before = self._messages(prompt, "user") if prompt else []
        messages = self._messages(answer, "assistant")
        # In many data sets the prompt is a text, which the answer's messages repeat.
        if messages[0]["role"] == "assistant" or not isinstance(prompt, str):
            messages = before + messages
        later = range(max(len(before), 1), len(messages))
        places = [place for place in later if messages[place]["role"] == "assistant"]
        if not places:
            raise JaxbartError("it has no answer of the assistant's; add one, or remove the row.")
        return [self._turn(messages[: place + 1], row) for place in places]

    def alternatives(self, prompt: list[int], answers: Sequence[list[int]]) -> Example:
        start = self.settings.start_token if self.config.has_encoder else prompt[-1]
        return as_alternatives([teacher_forced(prompt, answer, start) for answer in answers])

    def fitted_turns(
        self, prompt: list[int], answers: Sequence[list[int]], room: int = 0
    ) -> list[Turn]:
        """Each answer after the same prompt, which leaves `room` too; or none, to skip them.

        A decoder loses the beginning of its prompt, since the answer continues its end.
        """
        longest = max([room, *map(len, answers)])
        if self.config.has_encoder:
            if self.skips(max(len(prompt), longest)):
                return []
            cut = prompt if len(prompt) <= self.limit else prompt[: self.limit - 1] + prompt[-1:]
            return [Turn(cut, answer[: self.limit]) for answer in answers]
        if self.skips(len(prompt) + longest - 1):
            return []
        opening = self.tokenizer.opening if prompt[:1] == self.tokenizer.opening[:1] else []
        kept = max(self.limit + 1 - longest, 0 if room else self.limit // 2, len(opening) + 1)
        cut = opening + prompt[len(opening) :][len(opening) - kept :]
        return [Turn(cut, answer[: self.limit + 1 - len(cut)]) for answer in answers]

    def outputs(self, runtime: Runtime, records: Sequence[Record]) -> Iterator[tuple[Record, str]]:
        most = self.recipe.max_new_tokens or min(REPLY_TOKENS, self.limit // 2)
        asked: list[tuple[Record, list[int]]] = []
        for record in records:
            with blamed_on(record.place):
                prompt, references = self.question(*record.values)
                said = texts_in(record.values[0]) or texts_in(record.values[1], "user") or [""]
                shown = record._replace(values=[said[-1], references])
                asked += [(shown, x.prompt) for x in self.fitted_turns(prompt, [[]], most)]
        generation = Generation(runtime, seed=0, batch_size=16, max_new_tokens=most)
        results = generation.run(generation.prepare(ids, x.place) for x, ids in asked)
        return ((x, result.text) for (x, _), result in zip(asked, results, strict=True))

    def question(self, *values: Any) -> tuple[list[int], list[str]]:
        """A row's last prompt, and the right answers to it."""
        prompt, answer, *_, row = values
        return self.turns(prompt, answer, row)[-1].prompt, texts_in(answer, "assistant")[-1:]

    @cached_property
    def ends(self) -> tuple[int, ...]:
        if not (ends := as_ids(self.settings.options.get("eos_token_id"))):
            raise JaxbartError(
                "The model names no token that ends an answer; set eos_token_id in its "
                "generation_config.json."
            )
        return ends

    def _turn(self, messages: list[Any], row: Mapping[str, Any]) -> Turn:
        text = messages[-1].get("content", "")
        if not (text.strip() or "tool_calls" in messages[-1]):
            raise JaxbartError("an answer of the assistant's is blank; fill it in, or remove it.")
        prompt = self.tokenizer.chat_ids(messages[:-1], _variables(row))
        if self.config.has_encoder:
            require("tool_calls" not in messages[-1], "An answer", "a tool call", "text")
            return Turn(prompt, self._target(text))
        answer = self.tokenizer.answer_ids(messages, _variables(row))
        # A template may go on after the turn's end, or may mark no end.
        end = next((i for i, id in enumerate(answer) if id in self.ends), None)
        return Turn(prompt, [*answer, self.ends[0]] if end is None else answer[: end + 1])

    def _messages(self, value: Any, role: str) -> list[Any]:
        if self.recipe.source_prefix:
            raise JaxbartError("source_prefix is for prompts that are text; leave it out.")
        listed = [{"role": role, "content": value}] if isinstance(value, str) else value
        require(isinstance(listed, list), "A prompt or an answer", value, "text or messages")
        return checked_messages(listed, "messages")

    def _target(self, text: str) -> list[int]:
        tokenizer = self.settings.framed(self.tokenizer.target)
        return tokenizer.wrap(tokenizer.text_ids(text)).ids

    def _without_eos(self, text: str) -> str:
        for name in map(self.tokenizer.name, self.ends):
            text = text.removesuffix(name)
        return text


def _variables(row: Mapping[str, Any]) -> dict[str, Any]:
    """For the template, from the columns in which TRL's data sets have them."""
    tools, given = (row.get(find_key(row, x) or "") for x in ("tools", "chat_template_kwargs"))
    tools, given = (parsed(x) for x in (tools, given))
    require(isinstance(given or {}, dict), "chat_template_kwargs", given, "an object")
    return (given or {}) | ({"tools": tools} if tools else {})


def parsed(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) and value.strip() else value
    except (ValueError, RecursionError):
        raise JaxbartError(f"{value!r:.60} is not JSON; write the cell as JSON.") from None


def texts_in(value: Any, role: str | None = None) -> list[str]:
    if not isinstance(value, list):
        return [str(value)]
    messages = (x for x in value if isinstance(x, dict) and role in (None, x.get("role")))
    return [x["content"] if isinstance(x.get("content"), str) else "" for x in messages]
