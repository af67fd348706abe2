"""Reply to a conversation, which the checkpoint's chat template turns into a prompt."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxbart.decoding.defaults import MAXIMA
from jaxbart.errors import JaxbartError, blamed_on, is_list_of, require, require_choice
from jaxbart.tasks.base.runtime import Runtime
from jaxbart.tasks.base.sources import overflowing_sample
from jaxbart.tasks.generating.dispatch import check_one_for_each, generation_task
from jaxbart.tasks.generating.results import Result

Conversation = Sequence[Mapping[str, Any]]
ROLES = ("system", "user", "assistant", "tool")
REPLY_TOKENS = 512  # The most in a reply, if nothing sets a maximum length.


def replies(
    runtime: Runtime, given: Any, variables: Mapping[str, Any] | None, settings: Mapping[str, Any]
) -> list[Result]:
    """To one conversation, or to each of a list of them. All are checked before any runs."""
    require(isinstance(given, list | tuple), "messages", given, "a list of messages")
    are_several = given and isinstance(given[0], list | tuple)
    named = (
        {f"messages[{i}]": x for i, x in enumerate(given)} if are_several else {"messages": given}
    )
    prompts = {name: chat_prompt(runtime, x, name, variables) for name, x in named.items()}
    check_one_for_each(prompts, per_input := settings.get("per_input"))
    are_settings = is_list_of(per_input or (), lambda own: isinstance(own, Mapping))
    require(are_settings, "per_input", per_input, "a list with a dictionary for each conversation")
    # A prompt near the maximum length leaves its reply fewer tokens than the others have.
    limited = [
        {**own, **reply_limit(runtime, prompt, {**settings, **own})}
        for prompt, own in zip(prompts.values(), per_input or [{}] * len(prompts), strict=True)
    ]
    task = generation_task(runtime, **{**settings, "per_input": limited})
    return list(task.run([task.prepare(prompt, name) for name, prompt in prompts.items()]))


def chat_prompt(
    runtime: Runtime, messages: Conversation, name: str, variables: Mapping[str, Any] | None
) -> list[int]:
    """The ids of the checkpoint's template, filled with `messages` and any `variables`."""
    runtime.require_head("chat", "language")
    require(isinstance(variables, Mapping | None), "template_variables", variables, "a dictionary")
    messages = checked_messages(messages, name)
    with blamed_on(name):
        if overflowing_sample(runtime, text := "\n".join(x.get("content", "") for x in messages)):
            raise JaxbartError(
                f"its {len(text):,} characters are far more than the {runtime.window:,} tokens "
                "that the model reads; leave out the oldest messages."
            )
        return runtime.tokenizer.chat_ids(messages, variables or {})


def checked_messages(messages: Any, name: str) -> list[Any]:
    """As a template expects them."""
    is_list = isinstance(messages, list | tuple) and len(messages) > 0
    require(is_list, name, messages, "a list of at least one message")
    from jaxbart.tokenize.chat_template import normalized  # Late, since few need Jinja.

    messages = list(map(normalized, messages))
    for index, message in enumerate(messages):
        place = f"{name}[{index}]"
        require(isinstance(message, Mapping), place, message, "a role and its content")
        require_choice(f"{place}.role", message.get("role"), ROLES)
        content = message.get("content", "" if "tool_calls" in message else None)
        require(isinstance(content, str), f"{place}.content", content, "text")
    return messages


def reply_limit(
    runtime: Runtime, prompt: Sequence[int], asked: Mapping[str, Any], most: int = REPLY_TOKENS
) -> dict[str, int]:
    """The option that lets a reply run to its end, unless a maximum length was `asked` for."""
    if any(asked.get(name) is not None for name in MAXIMA):
        return {}
    config = runtime.config
    free = config.max_position_embeddings - (0 if config.has_encoder else len(prompt) - 1)
    most = runtime.settings.options.get("max_new_tokens") or most
    return {"max_new_tokens": max(min(most, free), 1)}
