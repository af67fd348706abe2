from dataclasses import replace

from benchmarks import ablation
from benchmarks.plots import plot_bars


def test_every_stage_of_the_ablation_gives_the_same_tokens(tiny, tmp_path, monkeypatch):
    """`ablate` raises otherwise, which holds the ancestry mask to a plain gather."""
    rates = ablation.ablate(replace(tiny.config, decoder_layers=1), 32, 8, beams=4)
    assert {"no cache", "cache", "ancestry mask", "drafts", "int8"} < rates.keys()
    monkeypatch.chdir(tmp_path)
    plot_bars("ablation", "tiny", {"one": rates, "another": rates})
    assert [path.suffix for path in tmp_path.glob("results/*")] == [".png"]
