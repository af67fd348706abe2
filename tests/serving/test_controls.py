"""The server takes constraints, a glossary, reranking, and what LangChain sends unasked."""

import json
from dataclasses import replace

import pytest

import jaxbart
from jaxbart.tasks.translate import Translator
from tests.serving.servers import held, hub, openai_client, serve, wait_until
from tests.support import family

TEXT = "The mill grinds flour."
pytestmark = pytest.mark.filterwarnings("ignore:deprecated", "ignore:.*sentences reached")


@pytest.fixture(scope="module")
def server(tiny):
    with serve(tiny) as running:
        yield running


def test_the_default_request_of_langchains_hugging_face_endpoint_samples(server, tiny):
    filters = {"top_p": 0.95, "typical_p": 0.95, "temperature": 0.8, "max_new_tokens": 8, "seed": 1}
    unasked = {"do_sample": False, "watermark": False, "return_full_text": False, "stop": []}
    text = hub(server).text_generation(TEXT, **filters, **unasked)
    assert text == tiny.generate(TEXT, do_sample=True, **filters)[0].text


def test_choices_come_back_as_written(server):
    choices = ["tide  mill", "flour"]
    with openai_client(server) as client:
        extra = {"choices": choices, "num_beams": 2}
        found = client.completions.create(model="tiny", prompt=TEXT, n=2, extra_body=extra)
    assert sorted(choice.text for choice in found.choices) == sorted(choices)


def test_a_translation_has_its_placeholder_its_term_and_an_alignment(server):
    parameters = {"glossary": {"mill": "wheel"}, "align": True, "max_new_tokens": 24}
    body = {"inputs": "The mill has {count}.", "parameters": parameters}
    status, answer = server.ask("/pipeline/translation", body)
    assert status == 200, answer
    [found] = json.loads(answer)
    text = found["translation_text"]
    assert ("wheel" in text, text.count("{count}"), "The mill" in text) == (True, 1, False)
    assert found["alignment"][-1]["output"][1] == len(text)


def test_ids_of_another_tokenizer_are_not_embedded(server):
    status, answer = server.ask("/v1/embeddings", {"input": [[0, 9, 2], [91, 58]]})
    assert (status, "input[1]" in answer, "check_embedding_ctx_length" in answer) == (
        400,
        True,
        True,
    )


def test_large_requests_whose_clients_left_hold_up_no_other(server):
    body = {"inputs": "Values: " + "%s " * 6000}
    with held(Translator, "prepare") as (_, calls):
        connections = [server.send("/pipeline/translation", body) for _ in range(40)]
        wait_until(lambda: calls and server.metric("open_requests") == 40)
        for connection in connections:
            connection.close()
        wait_until(lambda: server.metric("open_requests") == 0)
        assert "must be" in server.ask("/v1/completions", {"prompt": TEXT, "top_p": 2.0})[1]
        assert len(calls) == 1
    status, answer = server.ask("/pipeline/translation", {"inputs": "a" * (2**18 + 1)})
    assert (status, "262,144 characters" in answer) == (400, True)


def test_an_untranslated_sentence_is_named(server, monkeypatch):
    monkeypatch.setattr(Translator, "_written", lambda *_: None)
    answer = server.ask(
        "/pipeline/translation", {"inputs": TEXT, "parameters": {"max_new_tokens": 2}}
    )
    assert json.loads(answer[1]) == [{"translation_text": TEXT, "untranslated": [TEXT]}]


def test_a_cross_encoder_reranks_for_both_kinds_of_client(server):
    like, texts = family("bert-classifier"), ["A mill.", "The tide turns.", "Rye"]
    ranker = jaxbart.from_config(replace(like.config, labels=("score",), init_std=0.5))
    ranker = jaxbart.from_module(ranker.module, like=like)
    scores = [x.scores["score"] for x in ranker.classify([(TEXT, text) for text in texts])]
    order = sorted(range(3), key=lambda index: -scores[index])
    with serve(ranker) as own:
        found = json.loads(
            own.ask("/rerank", {"query": TEXT, "texts": texts, "return_text": True})[1]
        )
        body = {"model": "tiny", "query": TEXT, "documents": texts, "top_n": 2}
        results = json.loads(own.ask("/v1/rerank", body)[1])["results"]
    assert found == [
        {"index": x, "score": pytest.approx(scores[x]), "text": texts[x]} for x in order
    ]
    assert results == [{"index": x["index"], "relevance_score": x["score"]} for x in found[:2]]
    assert "serve a cross-encoder" in server.ask("/rerank", {"query": TEXT, "texts": texts})[1]
