"""Downloads from a Hub that the test serves itself."""

import hashlib
import http.server
import json
import logging
import shutil
import threading
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest

import jaxbart
from jaxbart import JaxbartError
from jaxbart.hub.checkpoint import read_config
from jaxbart.hub.locate import locate
from jaxbart.storage import VERSION_KEY
from tests.support import FAMILIES, FIXTURES, TINY

COMMIT = "c" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves by name the files of each folder under `server.root`, as repositories of acme.

    It lists nothing. A mirror also leaves out the headers that say why a request is refused.
    """

    def do_GET(self):
        self.server.requests.append(path := unquote(urlsplit(self.path).path))
        if not path.startswith("/acme/"):
            return self.refuse(404, "RepoNotFound")
        name, _, revision, file = path.removeprefix("/acme/").split("/", 3)
        folder, commit = self.server.root / name, self.server.commit
        if name == "gated":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if (self.command, file) in self.server.failing:
            return self.reply(400, {})
        if file in self.server.refused:
            return self.reply(403, {})
        if (self.command, file) == ("GET", self.server.garbled):
            return self.reply(200, {}, b"<" * (folder / file).stat().st_size)
        if not folder.is_dir():
            return self.refuse(404, "RepoNotFound")
        if revision not in ("main", commit):
            return self.refuse(404, "RevisionNotFound")
        if not (folder / file).is_file():
            return self.refuse(404, "EntryNotFound")
        content = (folder / file).read_bytes()
        etag = hashlib.sha1(content).hexdigest()
        self.reply(200, {"X-Repo-Commit": commit, "ETag": etag}, content)

    do_HEAD = do_GET

    def refuse(self, status, cause):
        headers = {"X-Error-Code": cause, "X-Repo-Commit": self.server.commit}
        self.reply(
            self.server.mirror_status or status, {} if self.server.mirror_status else headers
        )

    def log_message(self, *arguments):
        pass

    def reply(self, status, headers, content=b""):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(content)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 32


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A mirror that starts with acme/bart."""
    with Server(("127.0.0.1", 0), Hub) as server:
        server.commit, server.mirror_status, server.requests, server.failing = COMMIT, 404, [], []
        server.refused, server.garbled = [], None
        server.root = shutil.copytree(TINY, tmp_path / "hub" / "bart").parent
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def hub(server):
    """The folder of repositories."""
    return server.root


def snapshot(hub, name="bart"):
    return hub.parent / "cache" / f"models--acme--{name}" / "snapshots" / COMMIT


def cached(hub, name="bart"):
    folder = snapshot(hub, name)
    return {x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file()}


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.filterwarnings("ignore:The mirror refuses")
@pytest.mark.parametrize("mirror_status", [None, 403, 404])
def test_only_what_is_read_is_downloaded_and_that_is_said_once(server, hub, caplog, mirror_status):
    server.mirror_status = mirror_status
    for name in ("pytorch_model.bin", "flax_model.msgpack", "README.md"):
        (hub / "bart" / name).write_text(name)
    assert read_config("acme/bart").d_model == 32
    assert cached(hub) == {"config.json"}
    with caplog.at_level(logging.INFO, "jaxbart"):
        for _ in range(2):
            jaxbart.load("acme/bart")
    said = [record.getMessage() for record in caplog.records if record.name == "jaxbart"]
    assert said == ["Downloading acme/bart (0.3 MB) into the Hub's cache."]
    assert cached(hub) == {path.name for path in TINY.iterdir()}


def test_a_cached_model_costs_one_request_and_follows_its_branch(server, hub):
    (hub / "bart" / "chat_template.jinja").write_text("{{ messages }}")
    assert (locate("acme/bart", None) / "chat_template.jinja").read_text() == "{{ messages }}"
    server.requests.clear()
    assert locate("acme/bart", None) == snapshot(hub)
    assert server.requests == ["/acme/bart/resolve/main/config.json"]
    server.commit = "d" * 40
    assert (locate("acme/bart", None) / "model.safetensors").parent.name == server.commit


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_file_that_fails_is_not_taken_for_one_that_does_not_exist(server, hub, method):
    server.failing = [(method, "generation_config.json")]
    with pytest.raises(JaxbartError, match="check the connection"):
        locate("acme/bart", None)
    server.failing = []
    assert (locate("acme/bart", None) / "generation_config.json").exists()


def test_a_refusal_is_an_error_unless_the_mirror_refuses_all_that_it_lacks(
    server, hub, monkeypatch
):
    server.refused = ["generation_config.json"]
    with pytest.raises(JaxbartError, match=r"refused generation_config.json.*403"):
        locate("acme/bart", None)
    server.mirror_status = 403
    with pytest.warns(UserWarning, match="refuses generation_config.json, modules.json"):
        locate("acme/bart", None)
    server.refused = []
    for _ in ("online", "offline"):
        with pytest.warns(UserWarning, match="refuses modules.json"):
            assert (locate("acme/bart", None) / "generation_config.json").exists()
        go_offline(monkeypatch)


def test_a_file_that_an_earlier_release_took_for_absent_is_asked_for_again(hub):
    (locate("acme/bart", None) / "generation_config.json").unlink()
    [record] = (hub.parent / "cache").rglob(".jaxbart/*")
    record.write_text(json.dumps({VERSION_KEY: 1, "sizes": {"generation_config.json": None}}))
    assert (locate("acme/bart", None) / "generation_config.json").exists()


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_an_error_page_in_place_of_a_file_is_not_kept(server, file):
    server.garbled = file
    with pytest.raises(JaxbartError, match=f"what came as {file} is not JSON"):
        locate("acme/bart", None)
    server.garbled = None
    assert jaxbart.load("acme/bart").options().forced_bos_token_id == 0


def test_offline_a_file_that_was_never_asked_for_is_named(hub, monkeypatch):
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        huggingface_hub.hf_hub_download("acme/bart", name)
    with monkeypatch.context() as offline:
        go_offline(offline)
        with pytest.warns(UserWarning, match="cache has no generation_config.json"):
            model = jaxbart.load("acme/bart")
    with pytest.raises(JaxbartError, match=r"cache has no modules.json.*set pooling"):
        model.embed("Tide")
    jaxbart.load("acme/bart")
    go_offline(monkeypatch)
    assert jaxbart.load("acme/bart").embed([]).shape == (0, 32)


def test_what_another_library_cached_opens_without_the_hub(server, hub, monkeypatch):
    for name in ("config.json", "tokenizer.json"):
        huggingface_hub.hf_hub_download("acme/bart", name)
    with monkeypatch.context() as offline:
        go_offline(offline)
        with pytest.raises(JaxbartError, match="lacks the weights; unset HF_HUB_OFFLINE"):
            locate("acme/bart", None)
    huggingface_hub.hf_hub_download("acme/bart", "model.safetensors")
    hidden = (hub / "bart").rename(hub / "hidden")
    assert locate("acme/bart", None) == snapshot(hub)
    hidden.rename(hub / "bart")
    assert (locate("acme/bart", None) / "generation_config.json").exists()


def test_pytorch_shards_in_a_subfolder(hub, monkeypatch):
    folder = hub / "many" / "runs" / "[1]"
    shutil.copytree(FAMILIES / "gpt2", folder, ignore=shutil.ignore_patterns("*.safetensors"))
    shards = {x: f"pytorch_model-0000{x}-of-00002.bin" for x in "01"}
    for number, name in shards.items():
        shutil.copy(FIXTURES / "checkpoints" / "pytorch" / f"gpt2-{number}.bin", folder / name)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    for model in ("acme/many", hub / "many"):
        assert jaxbart.load(model, subfolder="runs/[1]").config.decoder_layers == 2
    (snapshot(hub, "many") / "runs" / "[1]" / shards["1"]).unlink()
    go_offline(monkeypatch)
    with pytest.raises(JaxbartError, match=r"lacks runs/\[1\]/pytorch_model-00001-of-00002.bin"):
        jaxbart.load("acme/many", subfolder="runs/[1]")


def test_modules_and_an_adapters_base_are_downloaded(hub):
    shutil.copytree(FAMILIES / "bert-bare", hub / "dense")
    shutil.copytree(FIXTURES / "checkpoints" / "sentence-dense", hub / "dense", dirs_exist_ok=True)
    jaxbart.load("acme/dense")
    assert {"1_Pooling/config.json", "3_Dense/model.safetensors"} <= cached(hub, "dense")
    shutil.copytree(FAMILIES / "roberta", hub / "base")
    shutil.copytree(FIXTURES / "checkpoints" / "roberta-new-head", hub / "lora")
    path = hub / "lora" / "adapter_config.json"
    path.write_text(path.read_text().replace("tests/fixtures/families/roberta", "acme/base"))
    assert len(jaxbart.load("acme/lora").config.labels) == 4


def test_half_a_download_is_refused_offline_and_finished_online(hub, monkeypatch):
    options = jaxbart.load("acme/bart").options()
    for name in ("generation_config.json", "tokenizer.json"):
        (snapshot(hub) / name).unlink()
    with monkeypatch.context() as offline:
        go_offline(offline)
        with pytest.raises(JaxbartError, match=r"lacks generation_config.json, tokenizer.json; un"):
            jaxbart.load("acme/bart")
    assert jaxbart.load("acme/bart").options() == options


def test_a_vocabulary_that_tokenizer_json_repeats_is_not_missed(hub, monkeypatch):
    shutil.copy(FAMILIES / "bart" / "merges.txt", hub / "bart")
    ids = jaxbart.load("acme/bart").tokenize("Tide")
    (snapshot(hub) / "merges.txt").unlink()
    go_offline(monkeypatch)
    assert jaxbart.load("acme/bart").tokenize("Tide") == ids


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gated", {}, "is gated; ask for access"),
        ("none", {}, "check the name"),
        ("bart", {"revision": "v9"}, "branches, tags or commits"),
        ("bart", {"subfolder": "best"}, "no best/config.json; leave out subfolder"),
        ("empty", {}, "no config.json; set subfolder"),
    ],
)
def test_a_refusal_names_its_cause(server, hub, name, settings, message):
    server.mirror_status = None
    (hub / "empty").mkdir()
    with pytest.raises(JaxbartError, match=message):
        jaxbart.load(f"acme/{name}", **settings)
