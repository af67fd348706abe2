"""Each example asserts what it shows."""

import runpy

import jax
import pytest

from tests.support import ROOT, python

EXAMPLES = ROOT / "examples"


@pytest.fixture
def printed(monkeypatch, capsys, quick_shuffle):
    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_rotary_positions_and_experts_train_and_decode(printed):
    assert printed("rotary_experts.py").strip() == "green red"


def test_a_recurrent_decoder_trains_and_decodes(printed):
    assert printed("recurrent.py").strip() == "green red"


def test_r_drop_learns_to_swap_words(printed):
    assert printed("r_drop.py").strip() == "green red"


@pytest.mark.checkpoint
@pytest.mark.parametrize("adapter", ["lora", "soft-prompt"])
def test_only_an_adapter_changes_and_generate_shows_it(printed, adapter):
    assert "Run" in printed("adapters.py", adapter)


def test_a_captioner_names_the_bright_quarter_of_pictures_that_it_has_not_seen():
    spots = jax.random.randint(jax.random.split(jax.random.key(1))[0], (8,), 0, 4)
    quarters = ["top left", "top right", "bottom left", "bottom right"]
    run = python(EXAMPLES / "captioner.py")  # It asserts that Flax was never imported.
    assert (run.stdout.splitlines(), run.returncode) == ([quarters[spot] for spot in spots], 0)
