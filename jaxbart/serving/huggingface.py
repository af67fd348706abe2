"""Hugging Face's inference routes: `/pipeline/TASK` for each of the model's tasks, and `/`."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, get_type_hints

from fastapi import APIRouter
from fastapi import Body as FromBody
from starlette.responses import Response

from jaxbart.serving import hf_generating, hf_reading
from jaxbart.serving.service import Served
from jaxbart.tasks.direction import task_pairs
from jaxbart.tasks.documents import translates
from jaxbart.tasks.runtime import SUMMARIES, Runtime

_ROUTES: dict[str, Callable[..., Awaitable[Response]]] = {
    "summarization": hf_generating.summarization,
    "translation": hf_generating.translation,
    "text-generation": hf_generating.text_generation,
    "fill-mask": hf_reading.fill_mask,
    "text-classification": hf_reading.text_classification,
    "zero-shot-classification": hf_reading.zero_shot_classification,
    "token-classification": hf_reading.token_classification,
    "question-answering": hf_reading.question_answering,
    "feature-extraction": hf_reading.feature_extraction,
    "sentence-similarity": hf_reading.sentence_similarity,
}
_BY_HEAD = {
    "masked-language": ["fill-mask"],
    "classifier": ["text-classification", "zero-shot-classification"],
    "tokens": ["token-classification"],
    "span": ["question-answering"],
}
# The client sends every task to the one address that it was given. These fields give some away.
_TELLING_FIELDS = {
    "tgt_lang": "translation",
    "candidate_labels": "zero-shot-classification",
    "source_sentence": "sentence-similarity",
    "stream": "text-generation",
}


def tasks_of(runtime: Runtime) -> list[str]:
    """The model's tasks, with its main one first."""
    config, tasks = runtime.config, list(_BY_HEAD.get(runtime.config.head, []))
    if config.head == "language" and config.has_encoder:
        tasks = ["text-generation", "summarization", "translation"]
        if SUMMARIES in runtime.settings.options_by_task:
            tasks.insert(0, "summarization")
        elif task_pairs(runtime) or runtime.tokenizer.languages or translates(runtime, {}):
            tasks.insert(0, "translation")
        tasks += ["fill-mask"] if runtime.tokenizer.mask_id is not None else []
    elif config.head == "language":
        tasks = ["text-generation"]
    return list(dict.fromkeys([*tasks, "feature-extraction", "sentence-similarity"]))


def router_for(runtime: Runtime) -> APIRouter:
    router, tasks = APIRouter(tags=["Hugging Face"]), tasks_of(runtime)
    for task in tasks:
        router.post(f"/pipeline/{task}")(_ROUTES[task])

    @router.post("/", description=f"As /pipeline/{tasks[0]}, unless the body is another task's.")
    async def main_task(body: Annotated[dict[str, Any], FromBody()], service: Served) -> Response:
        parts = (body, body.get("inputs"), body.get("parameters"))
        fields = {field for part in parts if isinstance(part, dict) for field in part}
        told = (task for field, task in _TELLING_FIELDS.items() if field in fields)
        route = _ROUTES[next((task for task in told if task in tasks), tasks[0])]
        return await route(get_type_hints(route)["body"].model_validate(body), service)

    return router
