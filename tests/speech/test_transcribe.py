"""Whisper: its numbers, the format of its output, and what is done with a window's result."""

import gc
import itertools
import json
import re
import weakref
from dataclasses import replace

import jax
import numpy as np
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file

import jaxbart
from benchmarks import speech
from jaxbart import JaxbartError, training
from jaxbart import functional as F
from jaxbart.analysis.metrics import wer
from jaxbart.files.audio import Audio
from jaxbart.serving.limits import Limits
from jaxbart.serving.service import Service
from jaxbart.tasks.generation import Generation
from jaxbart.tasks.speech.transcripts import Segment, Transcript
from jaxbart.training.run.history import read_metrics
from tests.serving.servers import KEY, running
from tests.speech.sounds import RATE, WHISPER, warble, whisper, write_sound
from tests.support import write_rows

RECORDED = np.load(WHISPER.with_suffix(".npz"))
END, EN, DE, TRANSCRIBE, NO_SPEECH, TIME = 256, 258, 259, 262, 265, 267


def test_frames_logits_and_language_are_those_of_transformers():
    model, samples = whisper(), np.float32(RECORDED["samples"])
    frames = jax.jit(F.log_mel)(np.pad(samples, (0, 2 * RATE - len(samples))))
    assert_allclose(frames, RECORDED["frames"], atol=2e-3)
    inputs = RECORDED["frames"][None], RECORDED["target"][None]
    logits = jax.jit(lambda module: module(*inputs))(model.module)
    assert_allclose(logits[0], RECORDED["logits"], atol=1e-3)
    [found] = model.transcribe(samples)
    assert f"<|{found.language}|>" == model.tokenizer.name(int(RECORDED["language"][0]))


def test_it_is_saved_as_transformers_stores_it(tmp_path):
    whisper().save(saved := tmp_path / "saved")
    ours, theirs = (load_file(x / "model.safetensors") for x in (saved, WHISPER))
    jax.tree.map(assert_array_equal, ours, theirs)
    ours, theirs = (
        json.loads((x / "generation_config.json").read_text()) for x in (saved, WHISPER)
    )
    assert theirs.keys() - ours.keys() <= {"transformers_version", "_from_model_config"}
    assert json.loads((saved / "preprocessor_config.json").read_text())["chunk_length"] == 2


def test_the_search_keeps_to_the_format_and_times_only_go_forward(monkeypatch):
    outputs, result = [], Generation.result
    monkeypatch.setattr(Generation, "result", lambda *x: outputs.append(y := result(*x)) or y)
    [found] = whisper().transcribe([warble(15)])
    times = [time for x in found.segments for time in (x.start, x.end)]
    assert times == sorted(times)
    assert 0 <= times[0] < times[-1] <= found.duration == 15
    assert all(x.start < x.end for x in found.segments)
    for tokens in (x.tokens for x in outputs):
        kinds = "".join(
            "t" if x >= TIME else "." if x == END else "c" if x > END else "w" for x in tokens
        )
        assert re.fullmatch(r"cc(tw+t)*(tw*)?\.?", kinds)
        assert [x for x in tokens if x >= TIME] == sorted(x for x in tokens if x >= TIME)
        assert 7 not in tokens  # The checkpoint bans it.


def said(*parts, language=EN, log_prob=-0.1, reason="eos"):
    """Each part is a text, or a time in seconds."""
    ids = whisper().tokenizer.text_ids
    spelt = (
        ids(x) if isinstance(x, str) else x if isinstance(x, list) else [TIME + round(x * 50)]
        for x in parts
    )
    tokens = [language, TRANSCRIBE, *itertools.chain(*spelt), END]
    return jaxbart.Result(
        text="", tokens=tokens, log_probs=[log_prob] * len(tokens), finish_reason=reason
    )


SILENT, LOOP = said(language=NO_SPEECH), said(0, " la" * 40, reason="length")
HALVES = [[id] for id in whisper().tokenizer.text_ids("é")]
SCRIPTS = {
    "silence": ([SILENT, said(0, " You", 1, log_prob=-0.9)], []),
    "speech that seemed silence": ([SILENT, said(0, " Hi", 1.8)], [(0, 1.8, "Hi")]),
    "marks alone": ([said(0, " * *", 1.8)], []),
    "a loop": ([LOOP, LOOP, said(0, " la", 1.8)], [(0, 1.8, "la")]),
    "out of room": ([said(0, " a", reason="length"), said(0, " a b", 1.8)], [(0, 1.8, "a b")]),
    "an early end": ([said(0, " a", 0.2), said(0, " b", 1.6)], [(0, 0.2, "a"), (0.2, 1.8, "b")]),
    "times past the end": ([said(0, " a", 1.94, 1.94, " b", 2)], [(0, 1.9, "a b")]),
    "a split character": ([said(0, HALVES[0], 1, 1, HALVES[1], 1.8)], [(0, 1.8, "é")]),
}


def scripted(monkeypatch, results):
    requests = []

    def decode(_, asked):
        for request in list(asked):
            requests.append(request)
            yield results[len(requests) - 1]

    monkeypatch.setattr(Generation, "decode", decode)
    return requests


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_windows_faults_are_mended(name, monkeypatch):
    results, expected = SCRIPTS[name]
    requests = scripted(monkeypatch, results)
    [found] = whisper().transcribe([warble(1.9)])
    assert [(x.start, x.end, x.text) for x in found.segments] == expected
    assert found.text == " ".join(text for *_, text in expected)
    assert len(requests) == len(results)
    assert (requests[-1].options.repetition_penalty > 1) == (name == "a loop")


def test_the_first_sure_language_is_that_of_the_whole_recording(monkeypatch):
    unsure, sure = said(0, " a", 2, log_prob=-2), said(0, " b", 2, language=DE)
    script = iter([[unsure, sure, said(0, " c", 2)], [said(0, " d", 2, language=DE)]])
    monkeypatch.setattr(Generation, "decode", lambda _, asked: iter(list(asked) and next(script)))
    [found] = whisper().transcribe([warble(5)])
    assert (found.language, found.text) == ("de", "a b d")
    times = [time for x in found.segments for time in (x.start, x.end)]
    assert (times == sorted(times), times[0], times[-1]) == (True, 0, 5)


@given(
    st.lists(st.text("ab <&\n界", min_size=1, max_size=300).filter(str.strip), max_size=3),
    st.integers(1, 30),
)
def test_subtitles_are_short_and_keep_their_text(texts, seconds):
    segments = tuple(
        Segment(3590 + 30 * i, 3590 + 30 * i + seconds, x) for i, x in enumerate(texts)
    )
    transcript = Transcript(text="", language="en", segments=segments, duration=4000)
    _, *cues = (x.split("\n") for x in transcript.subtitles("vtt").split("\n\n")[:-1])
    shown = ""
    for times, *lines in cues:
        start, end = (
            np.dot([float(x) for x in y.split(":")], [3600, 60, 1]) for y in times.split(" --> ")
        )
        lines = [x.replace("&lt;", "<").replace("&amp;", "&") for x in lines]
        assert (0 < end - start < 7.002, len(lines) <= 2, max(map(len, lines)) <= 42) == (True,) * 3
        shown += "".join(lines)
    assert "".join(shown.split()) == "".join("".join(texts).split())
    assert transcript.subtitles("srt").count(",") == 2 * len(cues)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.transcribe([warble(1)], language="xx"), "It knows de, en, es"),
        (lambda x: x.transcribe([warble(1)], num_beams=0), "num_beams must be"),
        (lambda x: x.transcribe([warble(1)], prompt="a"), "no setting prompt"),
        (lambda x: x.generate("Hello"), "reads frames and not text"),
        (lambda x: x.embed("Hello"), "reads frames and not text"),
        (lambda x: x.score([("a", "b")]), "reads frames and not text"),
        (lambda x: x.generate([np.zeros((201, 80))]), "at most 200"),
    ],
)
def test_what_it_cannot_do_is_refused(call, message):
    with pytest.raises(JaxbartError, match=message):
        call(whisper())


def test_the_command_writes_a_file_for_each_recording_and_overwrites_none(tmp_path, invoke):
    files = [write_sound(tmp_path / f"{x}.wav", x * warble(1.5)) for x in (1, 0)]
    [expected] = whisper().transcribe(files[0], language="German")
    given = ["transcribe", *files, "--model", WHISPER, "--language", "de"]
    rows = list(map(json.loads, invoke(*given, "--format", "jsonl").split("\n")[:2]))
    assert [(x["text"], x["language"]) for x in rows] == [(expected.text, "de"), ("", "de")]
    invoke(*given, "--format", "srt", "--output", tmp_path / "out")
    assert (tmp_path / "out/1.srt").read_text() == expected.subtitles()
    for output, message in (("out", "1.srt already exists"), ("a.srt", "a file of its own")):
        with pytest.raises(JaxbartError, match=message):
            invoke(*given, "--format", "srt", "--output", tmp_path / output)


def test_openais_client_is_answered(tmp_path):
    short, long = (write_sound(tmp_path / f"{x}.wav", warble(x)) for x in (1.5, 4))
    [expected] = whisper().transcribe(short)
    with running(Service(whisper()._runtime, "whisper", Limits(audio_seconds=3))) as server:
        audio = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0).audio

        def ask(file=short, **fields):
            return audio.transcriptions.create(file=file, model="whisper", **fields)

        assert ask().text == expected.text
        assert ask(response_format="vtt") == expected.subtitles("vtt")
        verbose = ask(response_format="verbose_json", timestamp_granularities=["segment"])
        assert (verbose.duration, verbose.segments[0].end) == (1.5, expected.segments[0].end)
        [english] = whisper().transcribe(short, translate=True)
        assert audio.translations.create(file=short, model="whisper").text == english.text
        for fields, message in [
            ({"file": long}, "at most 3 seconds"),
            ({"file": ("a.m3u8", b"#EXTM3U")}, "playlist"),
            ({"timestamp_granularities": ["word"]}, "segment"),
            ({"prompt": "a"}, "prompt"),
        ]:
            with pytest.raises(openai.BadRequestError, match=message):
                ask(**fields)
        assert server.ask("/v1/completions", {"prompt": "a"})[0] == 400


def test_word_errors_ignore_case_and_punctuation():
    assert wer(["It's OK, Bob!", "你好吗"], [["its ok rob today", "a"], ["你好"]]) == {"wer": 50}


@pytest.mark.usefixtures("quick_shuffle")
def test_it_learns_clips_through_an_adapter_and_is_evaluated(tmp_path, invoke):
    sounds = {"tide": warble(1), "mill": warble(1.5, RATE // 4)}
    rows = [{"audio": f"{x}.wav", "text": x, "Language": "de"} for x in sounds]
    for text, sound in sounds.items():
        write_sound(tmp_path / f"{text}.wav", sound)
    path = write_rows(tmp_path / "rows.jsonl", rows)
    settings = {"steps": 150, "learning_rate": 0.02, "lora_rank": 16, "batch_tokens": 400}
    asked = training.Recipe(
        task="transcribe",
        model=WHISPER,
        train=path,
        valid=path,
        out=tmp_path / "run",
        metric="wer",
        **settings,
    )
    training.train(asked)
    assert list(read_metrics(tmp_path / "run"))[-1]["valid_wer"] == 0
    invoke("export", asked.out, tmp_path / "adapter", "--adapter")
    assert jaxbart.evaluate(tmp_path / "adapter", path, num_beams=1) == {"rows": 2, "wer": 0}

    write_sound(tmp_path / "long.wav", warble(2.1))
    for row, message in [
        (rows[0] | {"audio": "long.wav"}, "line 1: .*long.wav is longer than 2 seconds"),
        (rows[0] | {"Language": None}, "line 1: it has no language"),
    ]:
        with pytest.raises(JaxbartError, match=message):
            training.train(replace(asked, train=write_rows(path, [row]), out=tmp_path / "other"))


@pytest.mark.checkpoint
@pytest.mark.skipif(not speech.is_installed(), reason="it needs Asterisk's voice prompts")
def test_real_speech_after_a_silent_start_loses_no_words(tmp_path):
    model, [(path, text)] = jaxbart.load("openai/whisper-tiny"), speech.recordings(1, 9, tmp_path)
    hiss = np.float32(np.random.default_rng(0).normal(0, 0.002, 35 * RATE))
    samples = np.concatenate([hiss, *Audio.of(path, "").blocks(), hiss])
    found, silence = model.transcribe([samples, hiss], num_beams=1)
    assert (found.language, silence.text, silence.language) == ("en", "", None)
    assert 34 < found.segments[0].start < 36 < 65 < found.segments[-1].end
    assert wer([found.text], [[text]])["wer"] < 10


def test_a_window_that_is_done_is_freed_without_the_garbage_collector(monkeypatch):
    made, request = [], Generation.request

    def watched(*arguments):
        made.append(weakref.ref((found := request(*arguments)).frames))
        return found

    monkeypatch.setattr(Generation, "request", watched)
    gc.disable()
    try:
        whisper().transcribe(warble(5), language="en", num_beams=1)
        assert {frames() is None for frames in made} == {True}
    finally:
        gc.enable()
