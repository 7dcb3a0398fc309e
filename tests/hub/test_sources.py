"""Hub ids, against a small Hub of our own on the loopback interface."""

import hashlib
import http.server
import json
import threading

import huggingface_hub
import pytest
from huggingface_hub import constants

from tests.hub.examples import assert_same, bundle
from transformer import hub
from transformer.errors import UserError

FIRST, SECOND = "1" * 40, "2" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        parts = self.path.partition("?")[0].strip("/").split("/")
        is_listing = parts[0] == "api"
        _, model, _, revision, *name = [*parts[2:], "", "main"][:4] if is_listing else parts
        commit = server.branches.get(revision or "main", revision)
        if model == "missing":
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if commit not in server.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        folder = server.commits[commit]
        if is_listing:
            files = [{"rfilename": str(path.relative_to(folder))} for path in folder.rglob("*.*")]
            body = {"id": model, "sha": commit, "siblings": files}
            return self.answer(200, {}, json.dumps(body).encode())
        if model == "gated":
            return self.answer(403, {"X-Error-Code": "GatedRepo"})
        body = folder.joinpath(*name).read_bytes()
        self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}, body)

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Server(http.server.HTTPServer):
    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = Server(("127.0.0.1", 0), Handler)
    server.requests, server.branches = [], {"main": FIRST}
    server.commits = {FIRST: tmp_path / "first", SECOND: tmp_path / "second"}
    hub.export(bundle("bert", pooling="max"), server.commits[FIRST])
    hub.export(bundle("gpt2"), server.commits[SECOND])
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    address = f"http://127.0.0.1:{server.server_port}"
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("TRANSFORMER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    huggingface_hub.close_session()
    yield server
    server.stop()
    huggingface_hub.close_session()


def test_a_cached_model_loads_without_a_request(server):
    assert_same(hub.load("owner/model"), bundle("bert", pooling="max"))
    server.requests.clear()
    for name in ("owner/model", f"owner/model@{FIRST}"):
        assert_same(hub.load(name), bundle("bert", pooling="max"))
    assert server.requests == []


def test_a_named_branch_is_followed_while_the_hub_answers(server):
    assert hub.load("owner/model").config.family == "encoder"
    server.branches["main"] = SECOND
    assert hub.load("owner/model@main").config.family == "decoder"
    assert hub.load("owner/model", revision=FIRST).config.family == "encoder"
    server.stop()
    assert hub.load("owner/model@main").config.family == "decoder"


def test_another_programs_cache_loads_offline_and_says_what_is_unknown(server, tmp_path, capsys):
    hub.load("owner/model")
    (tmp_path / "cache/hub" / f"{FIRST}.json").unlink()
    server.stop()
    assert_same(hub.load("owner/model"), bundle("bert", pooling="max"))
    assert "as if it had no chat_template.jinja" in capsys.readouterr().err


def test_a_file_that_is_known_to_be_missing_from_the_cache_is_not_done_without(server, tmp_path):
    hub.load("owner/model")
    next((tmp_path / "hub").rglob("modules.json")).unlink()
    server.stop()
    with pytest.raises(UserError, match="cannot be reached"):
        hub.load("owner/model")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/gated", "gated. Accept its terms"),
        ("owner/missing", "Check the spelling"),
        ("owner/model@other", "no revision other"),
    ],
)
def test_a_model_that_the_hub_withholds_gets_a_remedy(server, name, message):
    with pytest.raises(UserError, match=message):
        hub.load(name)


def test_no_network_gets_a_remedy(server):
    server.stop()
    with pytest.raises(UserError, match=r"cannot be reached.*Check the network"):
        hub.load("owner/model")


def test_a_refused_model_costs_no_download_of_weights(server):
    (server.commits[FIRST] / "config.json").write_text('{"model_type": "mamba"}')
    with pytest.raises(UserError, match="gpt2, llama, t5, bert, vit"):
        hub.load("owner/model")
    assert not any("safetensors" in request for request in server.requests)


@pytest.mark.parametrize(
    "name", ["./gone", "/gone", "~/gone-folder", "a/b/c", "gone/", "first/gone", ""]
)
def test_a_path_that_does_not_exist_is_not_looked_up(server, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="There is no such folder"):
        hub.load(name)
    assert server.requests == []
