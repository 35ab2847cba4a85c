"""Only the Hub's own answer makes a file absent, and a name is looked for in a stated order."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from feedline import FeedlineError
from feedline.errors import FeedlineWarning, MissingFileError
from feedline.storage import hub
from feedline.storage.locating import Location, locate

FILES = {"tokenizer.json": b"{}", "config.json": b"[]"}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.rpartition("/")[2]
        body = FILES.get(name, b"")
        headers = {"X-Repo-Commit": "a" * 40, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
        status = 200
        if self.server.failure:
            status, headers = self.server.failure
        elif name not in FILES:
            status = 404
            headers["X-Error-Code"] = "EntryNotFound"
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The client reads HF_ENDPOINT and the like at import, so its constants are set instead."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.failure = None
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # the client's own backoff
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("status", [503, 404, None], ids=["outage", "a gateway's 404", "offline"])
def test_without_the_hub_only_what_it_once_said_is_known(server, monkeypatch, status):
    path = hub.fetch("lab/model", "tokenizer.json")
    assert Path(path).read_bytes() == b"{}"
    assert hub.fetch("lab/model", "absent.json") is None
    if status:
        server.failure = status, {}
    else:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub.fetch("lab/model", "tokenizer.json") == path
    assert hub.fetch("lab/model", "absent.json") is None
    with pytest.raises(hub.HubUnreachableError, match=r'config\.json of "lab/model"') as caught:
        hub.fetch("lab/model", "config.json")
    assert caught.value.status == status


@pytest.mark.parametrize(
    ("code", "message"), [("GatedRepo", "Accept its terms"), ("RepoNotFound", "set HF_TOKEN")]
)
def test_a_refusal_says_how_to_get_access(server, code, message):
    server.failure = 401, {"X-Error-Code": code}
    with pytest.raises(FeedlineError, match=message):
        hub.fetch("lab/model", "tokenizer.json")


def test_a_name_is_beside_the_recipe_or_else_here_with_a_warning_or_else_on_the_hub(
    tmp_path, monkeypatch, recwarn
):
    monkeypatch.chdir(tmp_path)
    base = str(tmp_path / "recipes")
    assert locate("lab/t5", base, "The model") == Location("hub", "lab/t5")
    (tmp_path / "lab/t5").mkdir(parents=True)
    with pytest.warns(FeedlineWarning, match="The model lab/t5 .* working directory") as caught:
        assert locate("lab/t5", base, "The model") == Location("folder", f"{tmp_path}/lab/t5")
    assert caught[0].filename == __file__
    assert locate("lab/t5", None, "The model") == Location("folder", f"{tmp_path}/lab/t5")
    (tmp_path / "recipes/lab").mkdir(parents=True)
    (tmp_path / "recipes/lab/t5").touch()
    assert locate("lab/t5", base, "The model") == Location("file", f"{base}/lab/t5")
    assert not recwarn
    with pytest.raises(MissingFileError, match=f"The model {base}/lab/t5 is not a folder"):
        monkeypatch.chdir("/")
        locate("./lab/t5", base, "The model", folders_only=True)
