"""The real clients get what `Model` gives."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from tests.serving.servers import KEY, serve
from tests.support import ROOT, family

ARTICLE = (ROOT / "examples" / "article.txt").read_text().strip()
TEXT = "The mill grinds flour."
# OpenAI's client prefers chat to completions, and random models seldom end a sentence.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated", "ignore:.*sentences reached")


@pytest.fixture(scope="module")
def server(tiny):
    with serve(tiny) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


def hub(server, task=None):
    return InferenceClient(f"{server.url}/pipeline/{task}" if task else server.url, api_key=KEY)


def test_answers_equal_generates_whatever_else_is_in_the_batch(tiny, client):
    kinds = [
        {"num_beams": 1},
        {"num_beams": 1, "min_new_tokens": 3},
        {"do_sample": True, "temperature": 0.7, "seed": 1},
        {"do_sample": True, "temperature": 1.3, "seed": 2},
    ]
    cases = [(ARTICLE[: 9 + 2 * i], kinds[i % 4] | {"max_new_tokens": 3 + i}) for i in range(20)]

    def ask(case):
        answer = client.completions.create(model="tiny", prompt=case[0], extra_body=case[1])
        return answer.choices[0].text, answer.usage.completion_tokens

    with ThreadPoolExecutor(10) as pool:
        served = list(pool.map(ask, cases))
    alone = [tiny.generate(text, **options)[0] for text, options in cases]
    assert served == [(result.text, len(result.tokens)) for result in alone]


def test_several_prompts_and_choices_come_in_order(tiny, client):
    prompts = [tiny.tokenize("Tide"), tiny.tokenize(TEXT)]
    answer = client.completions.create(
        model="tiny", prompt=prompts, n=2, max_tokens=5, extra_body={"num_beams": 2}
    )
    results = tiny.generate(prompts, num_beams=2, num_return_sequences=2, max_new_tokens=5)
    expected = [x.text for best in results for x in (best, *best.alternatives)]
    assert [(x.index, x.text) for x in answer.choices] == list(enumerate(expected))
    assert answer.usage.prompt_tokens == sum(map(len, prompts))


def test_streams_add_up_to_the_text_and_end_at_a_stop(tiny, server, client):
    options = {"do_sample": True, "seed": 3, "min_new_tokens": 20, "max_new_tokens": 24}
    [result] = tiny.generate(TEXT, **options)
    request = {"model": "tiny", "prompt": TEXT, "extra_body": options}
    *chunks, usage = client.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == result.text
    assert (len(chunks) > 2, usage.usage.completion_tokens) == (True, len(result.tokens))

    before, stop, _ = result.text.partition(result.text[8:11])
    [whole] = client.completions.create(**request, stop=stop).choices
    pieces = [x.choices[0] for x in client.completions.create(**request, stop=stop, stream=True)]
    assert whole.text == "".join(piece.text for piece in pieces) == before
    assert whole.finish_reason == pieces[-1].finish_reason == "stop"


def test_hugging_faces_stream_has_each_token(tiny, server):
    options = {"do_sample": True, "seed": 4, "max_new_tokens": 12}
    [result] = tiny.generate(TEXT, **options)
    client = hub(server)  # Were it collected, it would close its stream.
    events = list(client.text_generation(TEXT, stream=True, details=True, **options))
    assert [event.token.id for event in events] == result.tokens
    assert [event.token.logprob for event in events] == pytest.approx(result.log_probs, abs=1e-4)
    assert "".join(event.token.text for event in events) == events[-1].generated_text == result.text
    whole = hub(server).text_generation(TEXT, details=True, **options)
    assert [x.text for x in whole.details.tokens] == [event.token.text for event in events]


def test_models_and_embeddings(tiny, server, client):
    assert [model.id for model in client.models.list()] == ["tiny"]
    expected = tiny.embed(["Tide", TEXT])
    for form in ({}, {"encoding_format": "float"}):
        answer = client.embeddings.create(model="tiny", input=["Tide", TEXT], **form)
        np.testing.assert_array_equal([x.embedding for x in answer.data], expected)
    vectors = hub(server, "feature-extraction").feature_extraction(["Tide", TEXT])
    np.testing.assert_array_equal(vectors, expected)
    cosine = expected[0] @ expected[1] / np.linalg.norm(expected, axis=1).prod()
    assert hub(server).sentence_similarity("Tide", [TEXT]) == pytest.approx([cosine], abs=1e-5)


def test_whole_documents(tiny, server):
    options = {"max_new_tokens": 4, "num_beams": 1}
    summary = hub(server, "summarization").summarization(TEXT, generate_parameters=options)
    assert summary.summary_text == tiny.summarize(TEXT, **options)[0].text
    body = {"inputs": ARTICLE, "parameters": options | {"merge": "summary"}}
    [merged] = tiny.summarize(ARTICLE, merge="summary", **options)
    _, answer = server.ask("/pipeline/summarization", body)
    assert json.loads(answer) == [{"summary_text": merged.text}]
    translation = hub(server, "translation").translation(ARTICLE, generate_parameters=options)
    with pytest.warns(UserWarning, match="maximum length"):
        assert translation.translation_text == tiny.translate(ARTICLE, **options)[0].text


def test_each_client_raises_its_own_error_with_the_cause(server, client):
    with pytest.raises(openai.BadRequestError, match="at most 8 beams"):
        client.completions.create(model="tiny", prompt=TEXT, extra_body={"num_beams": 9})
    with pytest.raises(openai.NotFoundError, match="only the model tiny"):
        client.completions.create(model="other", prompt=TEXT)
    with pytest.raises(ValidationError, match="typical_p"):
        hub(server, "text-generation").text_generation(TEXT, typical_p=0.5)


def test_a_model_without_an_encoder_continues_its_prompt():
    model = family("gpt2")
    with serve(model) as server:
        text = hub(server).text_generation(TEXT, max_new_tokens=5, return_full_text=True)
    assert text == TEXT + model.generate(TEXT, max_new_tokens=5)[0].text


def test_fill_mask():
    model, text = family("bert"), "the <mask> mill"
    with serve(model) as server:
        found = hub(server).fill_mask(text)
    [filling] = model.fill_mask(text)
    assert [(x.token_str, x.score) for x in found] == [
        (x.token, x.score) for x in filling.candidates
    ]
    assert found[0].sequence == filling.text != found[1].sequence


def test_classification_with_the_models_labels_and_with_others():
    model, labels = family("bart-classifier"), ["tide", "flour"]
    with serve(model) as server:
        own = hub(server).text_classification(TEXT)
        others = hub(server).zero_shot_classification(TEXT, labels)
    assert {x.label: x.score for x in own} == model.classify(TEXT)[0].scores
    assert {x.label: x.score for x in others} == model.classify(TEXT, labels=labels)[0].scores


def test_question_answering():
    model = family("bert-span")
    with serve(model) as server:
        found = hub(server).question_answering("What?", TEXT)
    assert dict(found) == vars(model.answer([("What?", TEXT)])[0])


def test_token_classification():
    model = family("bert-tokens")
    with serve(model) as server:
        found = hub(server).token_classification(TEXT, aggregation_strategy="first")
    expected = [(x.text, x.label, x.start, x.score) for x in model.tag(TEXT)[0].entities]
    assert [(x.word, x.entity_group, x.start, x.score) for x in found] == expected != []
