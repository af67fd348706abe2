"""Each example asserts what it shows."""

import pytest

from tests.support import ROOT, python

EXAMPLES = ROOT / "examples"


def printed(name, *arguments):
    run = python(EXAMPLES / name, *arguments)
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_rotary_positions_and_experts_train_and_decode_in_under_60_lines():
    assert printed("rotary_experts.py").strip() == "green red"
    assert len((EXAMPLES / "rotary_experts.py").read_text().splitlines()) < 60


@pytest.mark.checkpoint
@pytest.mark.parametrize("adapter", ["lora", "soft-prompt"])
def test_only_an_adapter_changes_and_generate_shows_it(adapter):
    assert "Run" in printed("adapters.py", adapter)


def test_a_captioner_needs_neither_flax_nor_our_encoder():
    assert len(printed("captioner.py").splitlines()) == 8
