"""Rank passages by a cross-encoder, as text-embeddings-inference's and Cohere's clients ask."""

import uuid
from typing import Any, Literal

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from jaxbart.errors import JaxbartError, require
from jaxbart.serving.bodies import Body, ListOf
from jaxbart.serving.limits import require_at_most
from jaxbart.serving.openai import require_served
from jaxbart.serving.responses import json_response
from jaxbart.serving.service import Served, Service
from jaxbart.tasks.classify import Classification, Classifier

router = APIRouter(tags=["Reranking"])


class Query(Body):
    query: str
    truncate: bool = False


class RerankBody(Query):
    texts: ListOf[str]
    raw_scores: bool = False
    return_text: bool = False
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None


class Passage(Body):
    text: str


class CohereBody(Query):
    model: str | None = None
    documents: ListOf[str | Passage]
    top_n: int | None = Field(default=None, ge=1)
    return_documents: bool = False


@router.post("/rerank")
async def rerank(body: RerankBody, service: Served) -> Response:
    """Each text's index and score for the query, best first."""
    if direction := body.truncation_direction:
        own = "left" if service.runtime.tokenizer.cuts_start else "right"
        require(direction.lower() == own, "truncation_direction", direction, f"the model's, {own}")
    answers: list[dict[str, Any]] = []
    for index, found in await _ranked(service, body, body.texts, "texts"):
        score = (found.logits if body.raw_scores else found.scores)[found.label]
        text = {"text": body.texts[index]} if body.return_text else {}
        answers.append({"index": index, "score": score} | text)
    return json_response(answers)


@router.post("/v1/rerank")
@router.post("/v2/rerank")
async def cohere_rerank(body: CohereBody, service: Served) -> Response:
    """The `top_n` documents for the query, best first."""
    require_served(service, body.model)
    texts = [x if isinstance(x, str) else x.text for x in body.documents]
    results: list[dict[str, Any]] = []
    for index, found in (await _ranked(service, body, texts, "documents"))[: body.top_n]:
        document = {"document": {"text": texts[index]}} if body.return_documents else {}
        results.append({"index": index, "relevance_score": found.scores[found.label]} | document)
    return json_response({"id": uuid.uuid4().hex, "results": results})


async def _ranked(
    service: Service, body: Query, texts: list[str], name: str
) -> list[tuple[int, Classification]]:
    config = service.runtime.config
    if config.head != "classifier" or len(config.labels) != 1:
        raise JaxbartError(
            "This model does not give a pair of texts one score, so it cannot rank them; serve a "
            "cross-encoder such as cross-encoder/ms-marco-MiniLM-L6-v2."
        )
    read = len(body.query) * len(texts)
    require_at_most(service.limits.body_bytes, read, f"characters in the query times the {name}")
    settings = {"long": "truncate" if body.truncate else "error"}
    job = await service.run_batched(
        Classifier, settings, [(body.query, x) for x in texts], name=name
    )
    return sorted(enumerate(job.outcomes), key=lambda pair: -pair[1].logits[pair[1].label])
