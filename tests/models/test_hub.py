"""The real client, against a hub on this machine."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import huggingface_hub
import pytest
import yaml
from huggingface_hub import constants, file_download, hf_api

import ppdp
from ppdp.checkpoint.load import open_checkpoint
from ppdp.models.formats import hub
from tests.models.helpers import stored_model
from tests.models.test_folders import edit_tensors
from tests.runs import train

pytestmark = [pytest.mark.hub, pytest.mark.usefixtures("workspace")]
OLD, NEW = "a" * 40, "b" * 40
FROM_HUB = ["model.name_or_path=some/model", "model.sizes={}", "model.lora.rank=2"]


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        owner, name, *rest = path.removeprefix("/api/models").strip("/").split("/")
        revision = rest[1] if rest else "main"
        commit = self.server.branches.get(revision, revision)
        if name != "model":
            self.answer(
                *{"gated": (403, {"X-Error-Code": "GatedRepo"}), "busy": (500, {})}.get(
                    name, (404, {"X-Error-Code": "RepoNotFound"})
                )
            )
        elif not Path(commit).is_dir():
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif path.startswith("/api"):
            files = [{"rfilename": file.name} for file in Path(commit).iterdir()]
            self.answer(200, {}, json.dumps({"id": f"{owner}/{name}", "sha": commit, "siblings": files}).encode())
        else:
            content = Path(commit, rest[2]).read_bytes()
            self.server.asked.add(rest[2])
            self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}, content)

    do_HEAD = do_GET

    def answer(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def server(workspace, monkeypatch):
    edit_tensors(Path(shutil.copytree(stored_model(OLD, "gpt"), NEW)), lambda old: {k: -v for k, v in old.items()})
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.branches, server.asked, address = (
            {"main": OLD, "v1": OLD},
            set(),
            f"http://127.0.0.1:{server.server_port}",
        )
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        for place, name in ((constants, "ENDPOINT"), (hf_api.api, "endpoint")):
            monkeypatch.setattr(place, name, address)
        for place in (constants, file_download):
            monkeypatch.setattr(
                place, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
            )
        assert huggingface_hub.hf_hub_url("some/model", "config.json").startswith(address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(workspace / "cache"))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def commit_of(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())["model"]["revision"]


def test_a_run_records_its_commit_and_keeps_to_it_when_the_branch_moves(server):
    ppdp.plan("run.yaml", FROM_HUB)
    assert "config.json" in server.asked and "model.safetensors" not in server.asked
    assert train(*FROM_HUB, stop_after=2) == 0
    server.branches["main"] = NEW
    assert train(*FROM_HUB) == train(*FROM_HUB, "train.output_dir=new") == 0
    assert train(*FROM_HUB, "train.output_dir=tag", "model.revision=v1") == 0
    assert (
        list(map(commit_of, ("run", "new", "tag"))) == [OLD, NEW, OLD] and open_checkpoint("run").base.revision == OLD
    )
    server.shutdown()
    server.server_close()
    adapter = json.loads((ppdp.merge("run", "out", format="peft").path / "adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("some/model", OLD)
    assert huggingface_hub.ModelCard.load("out/README.md").data.base_model == "some/model"


def test_each_failure_has_its_own_message(server):
    def refused(name, words, **options):
        with pytest.raises(ppdp.UserError, match=words):
            hub.locate(name, **options)

    refused("some/typo", "no such model")
    refused("some/gated", "is gated")
    refused("some/busy", "error 500")
    refused("some/model", "no revision v2", revision="v2")
    Path(NEW, "model.safetensors").rename(Path(NEW, "pytorch_model.bin"))
    refused("some/model", "has no model.safetensors", revision=NEW)
    with pytest.raises(ppdp.UserError, match=r"has no model\.safetensors"):
        ppdp.plan("run.yaml", [*FROM_HUB, f"model.revision={NEW}"])
    hub.locate("some/model", weights=False)
    server.shutdown()
    server.server_close()
    refused("some/typo", "offline")
    refused("some/model", "offline")


def test_a_download_shows_its_bytes_on_a_terminal(server, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    hub.locate("some/model")
    assert "model.safetensors" in capsys.readouterr().err
    hub.locate("some/model")
    assert not capsys.readouterr().err
