import json
import os
import pty
import signal
import subprocess
import sys
import warnings

import pytest

from jaxbart import JaxbartError
from jaxbart.cli.app import app
from jaxbart.decoding.defaults import SUPPORTED
from jaxbart.tokenize.tokenizer import Tokenizer
from tests.support import ROOT, TINY, python, reference

GENERATION = reference("generation.json")
TEXTS = GENERATION["texts"]
COMMAND = ["-m", "jaxbart", "summarize", f"--model={TINY}"]


@pytest.fixture
def rows(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"id": i, "text": x}) + "\n" for i, x in enumerate(TEXTS)))
    return path


@pytest.fixture
def invoke(invoke):
    return lambda *arguments, **settings: invoke(*arguments, f"--model={TINY}", **settings)


def expressible_as_flags(case):
    options = case["options"]
    is_varied = options.get("length_penalty", 2.0) == 2.0
    return is_varied and None not in options.values() and "decoder_prefix" not in options


@pytest.mark.parametrize("case", list(filter(expressible_as_flags, GENERATION["cases"])))
def test_flags_give_the_tokens_of_transformers(invoke, rows, case):
    flags = [f"--{k.replace('_', '-')}={str(v).lower()}" for k, v in case["options"].items()]
    output = invoke("generate", rows, "--format=jsonl", "--batch-size=4", *flags)
    lines = list(map(json.loads, output.splitlines()))
    assert [line["id"] for line in lines] == list(range(6))
    found = [[x["tokens"] for x in (line, *line.get("alternatives", []))] for line in lines]
    assert found == case["tokens"]


def test_every_option_that_text_can_express_is_a_flag():
    flags = app.registered_commands[0].callback.__annotations__
    assert SUPPORTED - flags.keys() == {"logits_processor", "pad_token_id"}


def test_streaming_prints_what_batching_does(invoke, rows):
    output = invoke("generate", rows, "--batch-size=4")
    assert output.count("\n") == 6
    with pytest.warns(UserWarning, match="An output was cut"):
        assert invoke("generate", rows, "--stream") == output


def test_streamed_rows_are_sampled_apart(invoke):
    flags = ["--lines", "--do-sample", "--seed=1"]
    output = invoke("generate", "-", *flags, "--stream", input="Tide\n" * 3)
    assert len(set(output.splitlines())) == 3


def test_special_tokens_and_a_subfolder_reach_the_model(invoke, tiny):
    [result] = tiny.generate("Tide</s>Mill", special_tokens=True)
    arguments = ["generate", "-", "--format=jsonl", "--special-tokens"]
    assert json.loads(invoke(*arguments, input="Tide</s>Mill"))["text"] == result.text
    with pytest.raises(JaxbartError, match="absent"):
        invoke("generate", "-", "--subfolder=absent", input="Tide")


def test_standard_input_and_log_probs(invoke, tiny):
    line = json.loads(invoke("generate", "-", "--format=jsonl", "--log-probs", input="Tide\r\n"))
    assert "id" not in line
    assert line["log_probs"] == tiny.generate("Tide")[0].log_probs


def test_jsonl_keeps_letters_and_escapes_what_would_break_a_line(invoke, monkeypatch):
    monkeypatch.setattr(Tokenizer, "decode", lambda *_, **__: "Fähre 船\u2028\x9b")
    row = json.dumps({"id": "\ud800", "text": "Tide"})
    output = invoke("generate", "-", "--format=jsonl", input=row)
    assert output.startswith('{"id": "\\ud800", "text": "Fähre 船\\u2028\\u009b"')


def test_only_a_default_length_that_cuts_plain_text_is_warned_of(invoke, rows):
    def warned(*flags):
        with warnings.catch_warnings(record=True, action="always") as caught:
            output = invoke("generate", rows, "--batch-size=4", *flags)
        return output, [str(x.message) for x in caught if "--max-new-tokens" in str(x.message)]

    output, messages = warned("--format=jsonl")
    assert messages == warned("--max-length=10")[1] == []
    assert output.count('"finish_reason": "length"') == 1
    assert [x.split(" at ")[0] for x in warned()[1]] == ["An output was cut"]


def test_the_reading_flags_reach_the_reader(invoke):
    flags = ["generate", "-", "--batch-size=4"]
    table = "text\nМука\nRain\n"  # noqa: RUF001
    expected = invoke(*flags, "--lines", input=table.removeprefix("text"))
    assert expected.count("\n") == 2
    koi8 = table.encode("koi8-r")
    assert invoke(*flags, "--input-format=csv", "--encoding=koi8-r", input=koi8) == expected


def test_a_result_stays_on_one_line_and_cannot_drive_the_terminal(invoke, monkeypatch):
    monkeypatch.setattr(Tokenizer, "decode", lambda *_, **__: "[red]a\nb\x1b[2J")
    assert invoke("generate", "-", input="Tide") == "[red]a b [2J\n"


@pytest.mark.parametrize(
    ("arguments", "text", "message"),
    [
        (["-"], " ", "standard input is empty"),
        (["missing.txt", "--model=./also/missing"], "", "Cannot read missing.txt"),
        (["-", "--long=error"], '\n{"text": "' + "x" * 200 + '"}', "line 2 has 202 tokens"),
        (["-", "--field=body"], '{"text": "a"}\n{"text": "b"}', "line 1 has no field 'body'"),
        (["-", "--num-beams=0"], "a", "num_beams must be"),
        (["-", "--suppress-tokens=a,b"], "a", "--suppress-tokens takes ids"),
        (["-", "--stream", "--format=jsonl"], "a", "plain text"),
    ],
)
def test_bad_input_gives_one_line_and_no_output(arguments, text, message):
    run = python(*COMMAND, *arguments, input=text)
    assert (run.returncode, run.stdout, run.stderr.count("\n")) == (1, "", 1)
    assert message in run.stderr


def test_truncation_warns_and_a_second_run_compiles_nothing(tmp_path):
    env = {"JAXBART_CACHE": str(tmp_path), "JAXBART_KERNELS": "0", "JAX_COMPILATION_CACHE_DIR": ""}
    first = python(*COMMAND, "-", "--long=truncate", input="x" * 200, env=env)
    assert "warning: standard input: cut the last 42 of 202 tokens." in first.stderr.splitlines()
    stored = {path: path.stat().st_ino for path in tmp_path.glob("*/programs/*")}
    second = python(*COMMAND, "-", "--long=truncate", input="x" * 200, env=env)
    assert second.stdout == first.stdout
    assert len(stored) >= 5
    assert {path: path.stat().st_ino for path in tmp_path.glob("*/programs/*")} == stored


def test_a_terminal_gets_a_progress_bar_and_the_results_stay_on_standard_output(rows):
    terminal, device = pty.openpty()
    streams = {"capture_output": False, "stdout": subprocess.PIPE, "stderr": device}
    with subprocess.Popen(
        ["cat"], stdin=terminal, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as screen:
        run = python(*COMMAND, rows, env={"TERM": "xterm", "TTY_INTERACTIVE": "1"}, **streams)
        os.close(device)
        shown = screen.stdout.read()
    os.close(terminal)
    assert b"6/6" in shown
    assert run.stdout.count("\n") == 6


@pytest.mark.parametrize("stop", ["interrupt", "closed pipe"])
def test_an_interrupt_or_a_closed_pipe_ends_quietly(rows, stop):
    rows.write_text(rows.read_text() * 500)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, *COMMAND, rows, "--format=jsonl"]
    process = subprocess.Popen(command, cwd=ROOT, **pipes)
    with process:
        process.stdout.readline()
        if stop == "interrupt":
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        process.stdout.close()
        assert [x for x in process.stderr if not x.startswith((b"Compiling", b"Building"))] == []
        # Python's own handler, which waits for the running program, would give 130.
        assert process.wait() == (-signal.SIGINT if stop == "interrupt" else 1)


def test_help_imports_no_jax():
    run = python("-X", "importtime", "-m", "jaxbart", "summarize", "--help")
    assert "Beam search" in run.stdout
    assert "jaxlib" not in run.stderr
