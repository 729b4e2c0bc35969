"""Models by hub id, from a server of the test's own that the real client talks to."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import pytest
import yaml

from headrace.checkpoint.read.source import Source
from headrace.cli import main
from headrace.errors import UserError
from tests.checkpoint.runs import options_for, same_tensors, train
from tests.tiny import FAMILIES, save_model

OLD, NEW, UNLISTED = "a" * 40, "b" * 40, "c" * 40
SHARDS = ["model-00001-of-00001.safetensors", "mtp.safetensors"]
CLIENT = """
import json, sys
from headrace.checkpoint.read.source import Source
from headrace.errors import UserError

for line in sys.stdin:
    try:
        if line.startswith("open"):
            source = Source("owner/name", None, *line.split()[1:])
            answer = {"commit": source.commit, "warnings": source.warnings}
        else:
            files = [*source.tokenizer_files.values(), *source.weight_folder().glob("*.safetensors")]
            answer = {file.name: file.read_text() for file in files}
    except Exception as error:
        answer = {"error" if isinstance(error, UserError) else "crash": str(error)}
    print(json.dumps(answer), flush=True)
"""


def files_at(commit):
    index = json.dumps({"weight_map": {f"tensor{number}": name for number, name in enumerate(SHARDS)}})
    names = [*SHARDS, "tokenizer.json", "model-fp32.safetensors"]
    return {"config.json": "{}", "model.safetensors.index.json": index} | dict.fromkeys(names, commit)


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.silent:
            return self.server.closing.wait()
        words = urlparse(self.path).path.removeprefix("/api/models").split("/")[3:]
        kind, revision, name = [*(words or ["revision", "main"]), "", ""][:3]
        if (commit := self.server.refs.get(revision)) is None:
            return self.answer(404, "", {"X-Error-Code": "RevisionNotFound"})
        files = files_at(commit)
        tags = {name: hashlib.sha1(text.encode()).hexdigest() for name, text in files.items()}
        if kind == "revision":
            siblings = [{"rfilename": name} for name in files]
            return self.answer(200, json.dumps({"id": "owner/name", "sha": commit, "siblings": siblings}), {})
        if kind == "tree" and commit == UNLISTED:
            return self.answer(404, "", {})
        if kind == "tree":
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": tags[name]} for name in files]
            return self.answer(200, json.dumps(tree), {})
        return self.answer(200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{tags[name]}"'})

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, text, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(text)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The client reads its settings once, so it has a process of its own."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.closing = threading.Event()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    settings = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    settings |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
    settings |= {"HF_HOME": str(tmp_path_factory.mktemp("hub")), "HF_HUB_DISABLE_TELEMETRY": "1"}
    settings |= {"HF_HUB_ETAG_TIMEOUT": "3"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLIENT], env=settings, **pipes) as client:

        def ask(line):
            (limit := threading.Timer(120, client.kill)).start()
            print(line, file=client.stdin, flush=True)
            answer = client.stdout.readline()
            limit.cancel()
            return json.loads(answer)

        server.ask = ask
        yield server
        server.closing.set()
    server.shutdown()
    server.server_close()


@pytest.fixture
def hub(served):
    served.silent, served.refs = False, {"main": OLD, "next": NEW, OLD: OLD, NEW: NEW}
    return served


def whole(commit):
    return dict.fromkeys([*SHARDS, "tokenizer.json"], commit)


def test_the_files_that_the_index_names_are_fetched_and_no_others(hub):
    hub.ask("open")
    assert hub.ask("fetch") == whole(OLD)


def test_a_mirror_that_lists_no_tree_delivers_file_by_file(hub):
    hub.refs |= {"mirrored": UNLISTED, UNLISTED: UNLISTED}
    assert hub.ask("open mirrored") == {"commit": UNLISTED, "warnings": []}
    assert hub.ask("fetch") == whole(UNLISTED)


def test_all_files_are_of_one_commit_though_the_branch_moves(hub):
    assert hub.ask("open") == {"commit": OLD, "warnings": []}
    hub.refs["main"] = NEW
    assert hub.ask("fetch") == whole(OLD)


def test_a_revision_is_a_branch_or_a_commit_and_an_unknown_one_is_refused(hub):
    for revision in ("next", NEW):
        assert hub.ask(f"open {revision}")["commit"] == NEW
        assert hub.ask("fetch") == whole(NEW)
    assert "`nxet`. Correct --revision" in hub.ask("open nxet")["error"]


def test_a_cached_model_opens_while_the_hub_is_silent_and_any_other_is_refused(hub):
    hub.ask("open")
    hub.ask("fetch")
    hub.silent = True
    (warning,) = hub.ask("open")["warnings"]
    assert f"cached commit {OLD}" in warning
    assert hub.ask("fetch") == whole(OLD)
    assert "the hub did not deliver it" in hub.ask("open other")["error"]


@pytest.mark.parametrize("name", ["", "config.json"])
def test_a_local_model_has_no_commit_and_takes_no_revision(folders, name):
    assert Source(str(folders("olmoe") / name), None).commit is None
    with pytest.raises(UserError, match=r"--revision .* is local"):
        Source(str(folders("olmoe") / name), None, "main")


@pytest.fixture
def refs(tmp_path, monkeypatch):
    """The branches of a model with two commits, behind a stand-in for the client."""
    refs = {"main": OLD, "next": NEW, OLD: OLD, NEW: NEW}
    for seed, commit in enumerate((OLD, NEW)):
        save_model(tmp_path / commit, FAMILIES["olmoe"], seed)
    monkeypatch.setattr("headrace.base.hub.model_info", lambda *_, **__: None)
    monkeypatch.setattr(
        "headrace.base.hub.snapshot_download", lambda _, revision, **__: tmp_path / refs[revision or "main"]
    )
    return refs


def test_a_run_records_its_commit_and_resumes_with_it_after_the_branch_has_moved(tmp_path, refs):
    options = options_for("owner/name", tmp_path, max_steps=1, lora_rank=2, resume=True)
    train(options)
    refs["main"] = NEW
    train(options | {"max_steps": 2})
    assert yaml.safe_load((tmp_path / "run/run.yaml").read_text())["revision"] == OLD
    assert json.loads((tmp_path / "run/adapter/adapter_config.json").read_text())["revision"] == OLD
    with pytest.raises(UserError, match="--model has other weights"):
        train(options | {"max_steps": 3, "revision": "main"})


def test_convert_takes_a_revision(tmp_path, refs):
    assert main(["convert", "owner/name", str(tmp_path / "converted"), "--revision", "next"]) == 0
    assert same_tensors(tmp_path / "converted", tmp_path / NEW)
