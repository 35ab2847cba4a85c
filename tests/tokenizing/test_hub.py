"""Tokenizers from a Hub that is gated, failing, or out of reach."""

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import families
from support.commands import FEEDLINE, documents_in, jsonl

VOCAB = {"<|endoftext|>": 0, "text": 1, "<|im_end|>": 2}
SPEC = families.spec_with(
    {"type": "WordLevel", "vocab": VOCAB, "unk_token": "text"},
    [families.added(token, special=True) for token in ("<|endoftext|>", "<|im_end|>")],
)
FILES = {"tokenizer.json": SPEC, "tokenizer_config.json": {"eos_token": "<|im_end|>"}}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.rpartition("/")[2]
        self.server.asked.append(name)
        body, code = b"", None
        if self.server.gated and self.headers.get("Authorization") != "Bearer hf_member":
            status, code = 401, "GatedRepo"
        elif name in self.server.failing:
            status = 503
        elif "/tree/" in self.path and self.server.lists_files:
            listing = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in FILES]
            status, body = 200, json.dumps(listing).encode()
        elif name in self.server.hidden:
            status = 404
        elif name in FILES:
            status, body = 200, json.dumps(FILES[name]).encode()
        else:
            status, code = 404, "EntryNotFound"
        self.send_response(status)
        etag = hashlib.sha1(body).hexdigest()
        headers = {"Content-Length": len(body), "ETag": f'"{etag}"', "X-Repo-Commit": "0" * 40}
        for header, value in (headers | ({"X-Error-Code": code} if code else {})).items():
            self.send_header(header, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *words):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.gated, server.lists_files, server.failing, server.hidden = False, True, (), ()
        server.asked = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def prepare(hub, tmp_path):
    (tmp_path / "in.jsonl").write_bytes(jsonl(["text"]))
    # The Hub's client waits between its tries after a 503.
    (tmp_path / "sitecustomize.py").write_text("import time\ntime.sleep = lambda seconds: None")

    def prepare(*more_words, **settings):
        settings |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        if hub.failing:
            settings["PYTHONPATH"] = f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | settings
        words = ["prepare", "in.jsonl", "-o", "out", "--tokenizer", "some/model", "--workers", "1"]
        words += more_words
        with contextlib.suppress(FileNotFoundError):
            (tmp_path / "out.idx").unlink()
        return subprocess.run(
            [*FEEDLINE, *words], cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return prepare


def test_a_gated_model_is_explained_opened_by_a_token_and_then_cached(hub, prepare, tmp_path):
    hub.gated = True
    assert "is gated" in prepare().stderr
    assert prepare(HF_TOKEN="hf_member").returncode == 0
    offline = prepare(HF_HUB_OFFLINE="1")
    assert offline.returncode == 0
    assert "Warning" not in offline.stderr
    assert documents_in(tmp_path / "out") == [[[1, 2]]]
    shutil.rmtree(tmp_path / "hf")
    assert "HF_HUB_OFFLINE" in prepare(HF_HUB_OFFLINE="1").stderr


@pytest.mark.parametrize("file", ["tokenizer_config.json", "added_tokens.json"])
def test_a_failure_of_the_hub_does_not_pass_for_a_missing_file(hub, prepare, tmp_path, file):
    hub.failing = [file]
    ending = prepare()
    assert ending.returncode == 1
    assert f'{file} of "some/model"' in ending.stderr
    assert not (tmp_path / "out.idx").exists()


def test_half_a_cache_does_not_pass_for_a_whole_one(prepare, tmp_path):
    assert prepare().returncode == 0
    (no_such_file,) = (tmp_path / "hf").rglob("added_tokens.json")
    no_such_file.unlink()  # as in a cache that the first release filled
    ending = prepare(HF_HUB_OFFLINE="1")
    assert "does not say whether" in ending.stderr
    assert documents_in(tmp_path / "out") == [[[1, 2]]]

    (config,) = (tmp_path / "hf").rglob("tokenizer_config.json")
    config.unlink()
    ending = prepare(HF_HUB_OFFLINE="1")
    assert ending.returncode == 1
    assert 'tokenizer_config.json of "some/model"' in ending.stderr


def test_a_mirrors_bare_404_counts_only_if_its_listing_agrees(hub, prepare, tmp_path):
    hub.hidden = ["tokenizer_config.json"]
    assert 'tokenizer_config.json of "some/model"' in prepare().stderr
    shutil.rmtree(tmp_path / "hf")
    hub.hidden = ["special_tokens_map.json", "added_tokens.json"]
    for ending in (prepare(), prepare(HF_HUB_OFFLINE="1")):
        assert (ending.returncode, "Warning" in ending.stderr) == (0, False)


def test_a_chat_template_is_asked_for_only_with_chat_and_never_taken_for_absent(
    hub, prepare, tmp_path, monkeypatch
):
    template = "{% generation %}{{ messages[0].content }}<|im_end|>{% endgeneration %}"
    monkeypatch.setitem(FILES, "chat_template.jinja", template)  # it is served within quotes
    config = FILES["tokenizer_config.json"] | {"chat_template": "an older one"}
    monkeypatch.setitem(FILES, "tokenizer_config.json", config)
    assert prepare().returncode == 0
    assert not [name for name in hub.asked if "jinja" in name]

    (tmp_path / "in.jsonl").write_text('{"prompt": "a", "completion": "b"}')
    hub.failing = ["chat_template.jinja"]
    assert "chat_template.jinja" in prepare("--chat").stderr
    assert not (tmp_path / "out.idx").exists()
    hub.failing = []
    assert prepare("--chat").returncode == 0
    assert (tmp_path / "out.meta/chat_template.jinja").read_text() == json.dumps(template)
    assert prepare("--chat", HF_HUB_OFFLINE="1").returncode == 0
