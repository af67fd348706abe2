import pytest

from jaxbart import JaxbartError
from jaxbart.training import Recipe, train
from tests.support import ROOT, TINY

ARTICLE = ROOT / "examples" / "article.txt"
COMMANDS = [
    ["train", "--preset=gpt2", "--task=causal-lm", "--train", ARTICLE, "--out"],
    ["train", "--preset=gpt2", "--task=causal-lm", "--train", ARTICLE, "--sweep=seed=1,2", "--out"],
    ["summarize", ARTICLE, "--model", TINY, "--output"],
    ["export", TINY],
    ["bench", TINY, "--profile"],
    ["bench", TINY, "--plot"],
]


@pytest.fixture(autouse=True)
def nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_refuses_to_write_to_a_url(invoke, command):
    with pytest.raises(JaxbartError, match=r"^gs://bucket/run.png\S* is a URL.*copy it"):
        invoke(*command, "gs://bucket/run.png")


@pytest.mark.parametrize("url", ["s3://bucket/run", "https://example.com/run"])
def test_the_library_refuses_to_write_to_a_url(tiny, url):
    with pytest.raises(JaxbartError, match="is a URL"):
        tiny.save(url)
    with pytest.raises(JaxbartError, match="is a URL"):
        train(Recipe(model=str(TINY), train=str(ARTICLE), out=url))
