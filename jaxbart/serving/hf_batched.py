"""Hugging Face's tasks that give labels, spans or vectors. Concurrent requests share batches.

As on the Hub, most give a list of answers for a list of inputs, and the answer alone for one input.
"""

import json
from typing import Any, Literal

import numpy as np
from pydantic import Field
from starlette.responses import Response

from jaxbart.engine.buckets import power_of_two_bucket
from jaxbart.errors import require, require_choice
from jaxbart.serving.bodies import Body, ListOf, OneOrMore, as_list
from jaxbart.serving.embeddings import embed
from jaxbart.serving.limits import require_at_most
from jaxbart.serving.responses import json_response
from jaxbart.serving.service import Served
from jaxbart.serving.threads import in_thread
from jaxbart.tasks.answer import Answerer
from jaxbart.tasks.base.arguments import TEMPLATE, FillMaskArguments, Grouping, Long, with_defaults
from jaxbart.tasks.base.runtime import Runtime
from jaxbart.tasks.classify import Classification, Classifier
from jaxbart.tasks.fill_mask import Candidate, Filling, MaskFiller
from jaxbart.tasks.tag import Tagger
from jaxbart.tokenize.spans import STRIDE, WINDOW
from jaxbart.tokenize.tokenizer import MASKS

_GROUPINGS: dict[str, Grouping] = {"first": "word", "simple": "token", "none": "none"}
_MOST_CANDIDATES = 128


class Texts(Body):
    inputs: OneOrMore[str]


class FillMaskParameters(Body):
    top_k: int = Field(default=with_defaults(FillMaskArguments, {})["top_k"], ge=1)


class FillMaskBody(Texts):
    parameters: FillMaskParameters = FillMaskParameters()


class Pair(Body):
    text: str
    text_pair: str


class Truncation(Body):
    truncation: bool = False

    @property
    def long(self) -> Long:
        return "truncate" if self.truncation else "error"


class ClassificationParameters(Truncation):
    top_k: int | None = Field(default=None, ge=1)
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = None


class ClassificationBody(Body):
    inputs: OneOrMore[str | Pair]
    parameters: ClassificationParameters = ClassificationParameters()


class ZeroShotParameters(Truncation):
    candidate_labels: OneOrMore[str]  # One string is split at its commas.
    hypothesis_template: str = TEMPLATE
    multi_label: bool = False


class ZeroShotBody(Texts):
    parameters: ZeroShotParameters


class TaggingParameters(Body):
    aggregation_strategy: Literal["first", "simple", "none"] = "first"
    ignore_labels: ListOf[str] = Field(default=["O"])
    stride: int | None = None


class TaggingBody(Texts):
    parameters: TaggingParameters = TaggingParameters()


class Question(Body):
    question: str
    context: str


class AnsweringParameters(Body):
    max_answer_len: int | None = None
    max_seq_len: int | None = Field(default=None, ge=64)
    doc_stride: int | None = None
    # Only the values that change nothing are accepted.
    top_k: Literal[1] = 1
    align_to_words: Literal[False] = False
    handle_impossible_answer: Literal[False] = False


class AnsweringBody(Body):
    inputs: OneOrMore[Question]
    parameters: AnsweringParameters = AnsweringParameters()


class FeatureBody(Texts):
    normalize: bool | None = None
    dimensions: int | None = None
    prompt_name: str | None = None
    truncate: bool | None = None
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None
    encoding_format: Literal["float"] = "float"


class Sentences(Body):
    source_sentence: str
    sentences: ListOf[str]


class SimilarityBody(Body):
    inputs: Sentences
    parameters: Body = Body()


async def fill_mask(body: FillMaskBody, service: Served) -> Response:
    """`fill_mask`: the candidates for a text's mask, or a list of them for each of its masks."""
    texts, top_k, config = as_list(body.inputs), body.parameters.top_k, service.runtime.config
    # With a decoder, each candidate is a beam.
    most = service.limits.beams if config.has_decoder else min(_MOST_CANDIDATES, config.vocab_size)
    require_at_most(most, top_k, "candidates for a mask")
    masks = sum(text.count(mask) for text in texts for mask in MASKS)
    require_at_most(service.limits.inputs, masks * top_k, "candidates in a request")
    # Rounded up, since each number compiles a program and has batches of its own.
    settings: Any = {"top_k": power_of_two_bucket(top_k, 8, most)}
    job = await service.run_batched(MaskFiller, settings, texts, is_slow=config.has_decoder)
    task = MaskFiller(service.runtime, **settings)
    answers = (_candidates(task, *pair, top_k) for pair in zip(texts, job.outcomes, strict=True))
    return _shaped_like(body.inputs, await in_thread(lambda: list(answers)))


async def text_classification(body: ClassificationBody, service: Served) -> Response:
    """`classify` each text or pair with the model's own labels, best first."""
    function, top_k = body.parameters.function_to_apply, body.parameters.top_k
    given: list[str | Pair] = as_list(body.inputs)
    inputs = [x if isinstance(x, str) else (x.text, x.text_pair) for x in given]
    job = await service.run_batched(Classifier, {"long": body.parameters.long}, inputs)
    return json_response([_ranked(x, function)[:top_k] for x in job.outcomes])


async def zero_shot_classification(body: ZeroShotBody, service: Served) -> Response:
    """`classify` each text with the labels that are given, best first."""
    texts, parameters, limits = as_list(body.inputs), body.parameters, service.limits
    labels, template = parameters.candidate_labels, parameters.hypothesis_template
    if isinstance(labels, str):
        labels = [label.strip() for label in labels.split(",")]
    require_at_most(limits.inputs, len(texts) * len(labels), "pairs of a text and a label")
    characters = len(labels) * len(template) + template.count("{}") * sum(map(len, labels))
    require_at_most(limits.body_bytes, characters, "characters of hypotheses")
    settings = parameters.settings(multi_label="multi_label", long="long")
    settings |= {"labels": labels, "template": template}
    job = await service.run_batched(Classifier, settings, texts, passes=len(labels))
    return _shaped_like(body.inputs, list(map(_ranked, job.outcomes)))


async def token_classification(body: TaggingBody, service: Served) -> Response:
    """`tag` the entities of each text, by default as whole words."""
    parameters, ignored = body.parameters, set(body.parameters.ignore_labels)
    require("O" in ignored, "ignore_labels", parameters.ignore_labels, 'a list with "O"')
    require_at_most(service.runtime.window // 2, parameters.stride or 0, "tokens of stride")
    grouping = _GROUPINGS[parameters.aggregation_strategy]
    settings = {"grouping": grouping} | parameters.settings(stride="stride")
    job = await service.run_batched(Tagger, settings, as_list(body.inputs))
    label = "entity" if grouping == "none" else "entity_group"
    answers = [
        [
            {label: x.label, "score": x.score, "word": x.text, "start": x.start, "end": x.end}
            for x in tagging.entities
            if x.label not in ignored
        ]
        for tagging in job.outcomes
    ]
    return _shaped_like(body.inputs, answers)


async def question_answering(body: AnsweringBody, service: Served) -> Response:
    """`answer` each question with a span of its context."""
    given: list[Question] = as_list(body.inputs)
    parameters, pairs = body.parameters, [(x.question, x.context) for x in given]
    window = parameters.max_seq_len or min(WINDOW, service.runtime.window)
    stride = window * STRIDE // WINDOW if parameters.doc_stride is None else parameters.doc_stride
    # Otherwise a context could need a window for each of its tokens.
    lengths = (len(service.runtime.tokenizer.text_ids(question)) for question, _ in pairs)
    longest = await in_thread(lambda: max(lengths, default=0))
    require_at_most(window * 7 // 8, longest + stride, "tokens in a question and doc_stride")
    settings = {"window": window, "stride": stride}
    settings |= parameters.settings(max_answer_length="max_answer_len")
    job = await service.run_batched(Answerer, settings, pairs)
    return _shaped_like(body.inputs, list(map(vars, job.outcomes)))


async def feature_extraction(body: FeatureBody, service: Served) -> Response:
    """`embed` each text as one vector."""
    settings = body.settings(normalize="normalize", dimensions="dimensions", truncate="truncate")
    if body.prompt_name is not None:
        settings["prompt"] = _named_prompt(service.runtime, body.prompt_name)
    if direction := body.truncation_direction:
        own = "left" if service.runtime.tokenizer.cuts_start else "right"
        require(direction.lower() == own, "truncation_direction", direction, f"the model's, {own}")
    vectors, _ = await embed(service, as_list(body.inputs), **settings)
    return _shaped_like(body.inputs, vectors.tolist())


async def sentence_similarity(body: SimilarityBody, service: Served) -> Response:
    """The cosine between the source's vector and that of each other sentence."""
    texts = [body.inputs.source_sentence, *body.inputs.sentences]
    vectors, _ = await embed(service, texts, normalize=True)
    return json_response((vectors[1:] @ vectors[0]).tolist())


def _candidates(task: MaskFiller, text: str, filling: Filling, top_k: int) -> list[Any]:
    """A `sequence` has the best candidate in every other mask. A span's `token` is its first."""

    def described(place: int, candidate: Candidate) -> dict[str, Any]:
        chosen = [*filling.masks[:place], [candidate], *filling.masks[place + 1 :]]
        token = {"token": candidate.ids[0], "token_str": candidate.token}
        return token | {"score": candidate.score, "sequence": task.filled(text, chosen)}

    masks = [[described(i, x) for x in mask[:top_k]] for i, mask in enumerate(filling.masks)]
    return masks if len(masks) > 1 else masks[0]


def _named_prompt(runtime: Runtime, name: str) -> str:
    files = runtime.settings.embedding.files if runtime.settings.embedding else {}
    prompts = json.loads(files.get("config_sentence_transformers.json", "{}")).get("prompts")
    require(bool(prompts), "prompt_name", name, "left out, since this model has no prompts")
    require_choice("prompt_name", name, prompts)
    return prompts[name] or ""


def _ranked(found: Classification, function: str | None = None) -> list[dict[str, Any]]:
    """Each label with its score: the model's own, or that function of the logits."""
    scores = np.array(list((found.logits if function else found.scores).values()))
    if function == "softmax":
        scores = np.exp(scores - np.logaddexp.reduce(scores))
    elif function == "sigmoid":
        scores = np.exp(scores - np.logaddexp(scores, 0))
    return [{"label": x, "score": y} for x, y in zip(found.scores, scores.tolist(), strict=True)]


def _shaped_like(inputs: Any, answers: list[Any]) -> Response:
    return json_response(answers if isinstance(inputs, list) else answers[0])
