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
from tests.support import FAMILIES, FIXTURES, TINY

COMMIT = "c" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves each folder under `server.root` as a repository of the user acme."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        name, *rest = path.partition("/acme/")[2].split("/")
        folder = self.server.root / name
        if not folder.is_dir():
            self.reply(404, {"X-Error-Code": "RepoNotFound"})
        elif rest[:1] == ["tree"]:
            files = [file for file in folder.rglob("*") if file.is_file()]
            self.reply_json([self.describe(file, folder) for file in files])
        elif rest[:1] == ["revision"] and rest[1] != "main":
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif path.startswith("/api/"):
            self.reply_json({"id": f"acme/{name}", "sha": COMMIT})
        elif name == "gated":
            self.reply(401, {"X-Error-Code": "GatedRepo"})
        else:
            content = folder.joinpath(*rest[2:]).read_bytes()
            etag = hashlib.sha1(content).hexdigest()
            self.reply(200, {"X-Repo-Commit": COMMIT, "ETag": etag}, content)

    do_HEAD = do_GET

    def describe(self, file, folder):
        content, path = file.read_bytes(), file.relative_to(folder).as_posix()
        oid = hashlib.sha1(content).hexdigest()
        return {"type": "file", "path": path, "size": len(content), "oid": oid}

    def reply_json(self, content):
        self.reply(200, {}, json.dumps(content).encode())

    def reply(self, status, headers, content=b""):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(content)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The folder of repositories. It starts with acme/bart."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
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
        yield server.root
        server.shutdown()


def snapshot(hub, name="bart"):
    return hub.parent / "cache" / f"models--acme--{name}" / "snapshots" / COMMIT


def cached(hub, name="bart"):
    folder = snapshot(hub, name)
    return {x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file()}


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def test_only_what_is_read_is_downloaded_and_that_is_said_once(hub, caplog):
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


def test_pytorch_shards_in_a_subfolder(hub):
    folder = hub / "many" / "runs" / "[1]"
    shutil.copytree(FAMILIES / "gpt2", folder, ignore=shutil.ignore_patterns("*.safetensors"))
    shards = {x: f"pytorch_model-0000{x}-of-00002.bin" for x in "01"}
    for number, name in shards.items():
        shutil.copy(FIXTURES / "checkpoints" / "pytorch" / f"gpt2-{number}.bin", folder / name)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    for model in ("acme/many", hub / "many"):
        assert jaxbart.load(model, subfolder="runs/[1]").config.decoder_layers == 2
    with pytest.raises(JaxbartError, match=r"set subfolder to one of runs/\[1\]"):
        jaxbart.load("acme/many")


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
    ],
)
def test_a_refusal_names_its_cause(hub, name, settings, message):
    shutil.copytree(TINY, hub / "gated")
    with pytest.raises(JaxbartError, match=message):
        jaxbart.load(f"acme/{name}", **settings)
