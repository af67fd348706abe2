"""Hugging Face's tasks that read a text and give labels, spans or vectors.

As there, most give a list of answers for a list of inputs, and the answer alone for one input.
"""

from typing import Any, Literal

from pydantic import Field
from starlette.responses import JSONResponse, Response

from jaxbart.serving.bodies import Body, as_list
from jaxbart.serving.limits import require_at_most
from jaxbart.serving.service import Served, Service
from jaxbart.tasks.answer import Answerer
from jaxbart.tasks.classify import Classifier
from jaxbart.tasks.embed import Embedder
from jaxbart.tasks.fill_mask import Candidate, MaskFiller
from jaxbart.tasks.tag import Grouping, Tagger
from jaxbart.tasks.task import Task

_GROUPINGS: dict[str, Grouping] = {"first": "word", "simple": "token", "none": "none"}


class Texts(Body):
    inputs: str | list[str]


class TopK(Body):
    top_k: int | None = Field(default=None, ge=1)


class FillMaskBody(Texts):
    parameters: TopK = TopK()


class Pair(Body):
    text: str
    text_pair: str


class ClassificationParameters(TopK):
    function_to_apply: Literal["sigmoid", "none"] | None = None


class ClassificationBody(Body):
    inputs: str | Pair | list[str | Pair]
    parameters: ClassificationParameters = ClassificationParameters()


class ZeroShotParameters(Body):
    candidate_labels: list[str]
    hypothesis_template: str | None = None
    multi_label: bool | None = None


class ZeroShotBody(Texts):
    parameters: ZeroShotParameters


class TaggingParameters(Body):
    aggregation_strategy: Literal["first", "simple", "none"] = "simple"


class TaggingBody(Texts):
    parameters: TaggingParameters = TaggingParameters()


class Question(Body):
    question: str
    context: str


class AnsweringParameters(Body):
    max_answer_len: int | None = None
    top_k: Literal[1] = 1


class AnsweringBody(Body):
    inputs: Question | list[Question]
    parameters: AnsweringParameters = AnsweringParameters()


class FeatureBody(Texts):
    normalize: bool | None = None
    truncate: bool | None = None


class Sentences(Body):
    source_sentence: str
    sentences: list[str]


class SimilarityBody(Body):
    inputs: Sentences
    parameters: Body = Body()


async def fill_mask(body: FillMaskBody, service: Served) -> Response:
    """`fill_mask`: the candidates for a text's mask, or a list of them for each of its masks."""
    require_at_most(service.limits.beams, body.parameters.top_k or 1, "candidates for a mask")
    task = MaskFiller(service.runtime, **body.parameters.settings(top_k="top_k"))
    texts, answers = as_list(body.inputs), []
    for text, filling in zip(texts, await _outcomes(service, task, texts), strict=True):
        masks = [
            [_candidate(task, text, filling.masks, place, x) for x in mask]
            for place, mask in enumerate(filling.masks)
        ]
        answers.append(masks if len(masks) > 1 else masks[0])
    return _shaped_like(body.inputs, answers)


async def text_classification(body: ClassificationBody, service: Served) -> Response:
    """`classify` each text or pair with the model's own labels, best first."""
    function, top_k = body.parameters.function_to_apply, body.parameters.top_k
    task = Classifier(service.runtime, multi_label=function == "sigmoid")
    given: list[str | Pair] = as_list(body.inputs)
    inputs = [x if isinstance(x, str) else (x.text, x.text_pair) for x in given]
    found = await _outcomes(service, task, inputs)
    return JSONResponse(
        [_ranked(x.logits if function == "none" else x.scores)[:top_k] for x in found]
    )


async def zero_shot_classification(body: ZeroShotBody, service: Served) -> Response:
    """`classify` each text with the labels that are given, best first."""
    texts, parameters = as_list(body.inputs), body.parameters
    pairs = len(texts) * len(parameters.candidate_labels)
    require_at_most(service.limits.inputs, pairs, "pairs of a text and a label")
    settings = parameters.settings(
        labels="candidate_labels", template="hypothesis_template", multi_label="multi_label"
    )
    found = await _outcomes(service, Classifier(service.runtime, **settings), texts)
    return _shaped_like(body.inputs, [_ranked(x.scores) for x in found])


async def token_classification(body: TaggingBody, service: Served) -> Response:
    """`tag` the entities of each text."""
    grouping = _GROUPINGS[body.parameters.aggregation_strategy]
    task = Tagger(service.runtime, grouping=grouping)
    label = "entity" if grouping == "none" else "entity_group"
    answers = [
        [
            {label: x.label, "score": x.score, "word": x.text, "start": x.start, "end": x.end}
            for x in tagging.entities
        ]
        for tagging in await _outcomes(service, task, as_list(body.inputs))
    ]
    return _shaped_like(body.inputs, answers)


async def question_answering(body: AnsweringBody, service: Served) -> Response:
    """`answer` each question with a span of its context."""
    settings = body.parameters.settings(max_answer_length="max_answer_len")
    pairs = [(x.question, x.context) for x in as_list(body.inputs)]
    found = await _outcomes(service, Answerer(service.runtime, **settings), pairs)
    return _shaped_like(body.inputs, list(map(vars, found)))


async def feature_extraction(body: FeatureBody, service: Served) -> Response:
    """`embed` each text as one vector."""
    settings = body.settings(normalize="normalize")
    if body.truncate is not None:
        settings["long"] = "truncate" if body.truncate else "error"
    vectors = await _outcomes(service, Embedder(service.runtime, **settings), as_list(body.inputs))
    return _shaped_like(body.inputs, [vector.tolist() for vector in vectors])


async def sentence_similarity(body: SimilarityBody, service: Served) -> Response:
    """The cosine between the source's vector and that of each other sentence."""
    texts = [body.inputs.source_sentence, *body.inputs.sentences]
    source, *others = await _outcomes(service, Embedder(service.runtime, normalize=True), texts)
    return JSONResponse([float(source @ other) for other in others])


async def _outcomes[T](service: Service, task: Task[Any, T], inputs: list[Any]) -> list[T]:
    return await service.run(task, await service.prepare(task, inputs))


def _candidate(
    task: MaskFiller, text: str, masks: list[list[Candidate]], place: int, candidate: Candidate
) -> dict[str, Any]:
    """Its `sequence` has the best candidate in every other mask. A span's `token` is its first."""
    sequence = task.filled(text, [*masks[:place], [candidate], *masks[place + 1 :]])
    token = {"token": candidate.ids[0], "token_str": candidate.token}
    return token | {"score": candidate.score, "sequence": sequence}


def _shaped_like(inputs: Any, answers: list[Any]) -> Response:
    return JSONResponse(answers if isinstance(inputs, list) else answers[0])


def _ranked(scores: dict[str, float]) -> list[dict[str, Any]]:
    return [{"label": label, "score": score} for label, score in scores.items()]
