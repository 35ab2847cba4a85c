"""Whatever bytes a server sends, a read gives the right bytes or a clear error, and in time."""

import contextlib
import http.client
import random
import socket
import threading
import time

import pytest

from feedline import FeedlineError, storage
from feedline.storage import transport
from feedline.storage.s3_blob import S3Blob
from feedline.storage.transport import BadReply, Transport

HEAD = b"HTTP/1.1 206 Partial Content\r\nETag:  x \r\nContent-Range: bytes 0-4/5\r\n"
PLAIN = HEAD + b"Content-Length: 5\r\n\r\nhello"
CHUNKED = HEAD + b"Transfer-Encoding: chunked\r\n\r\n2;a=b\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n"
RETRIED = (BadReply, http.client.HTTPException, ConnectionError)


class Server:
    """Sends the next of `replies`, or else `reply`, and then hangs up unless told to stay."""

    def __init__(self, listener):
        self.reply, self.replies, self.stays, self.accepted = PLAIN, [], False, 0
        self.requests = []
        self.endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.client = Transport(self.endpoint, 30, None)
        threading.Thread(target=self._serve, args=(listener,), daemon=True).start()

    def _serve(self, listener):
        with contextlib.suppress(OSError):
            while True:
                link, _ = listener.accept()
                self.accepted += 1
                with link, contextlib.suppress(OSError):
                    while request := link.recv(4096):
                        self.requests.append(request)
                        reply = self.replies.pop(0) if self.replies else self.reply
                        for piece in [reply] if isinstance(reply, bytes) else reply():
                            link.sendall(piece)
                        if not self.stays:
                            break

    def get(self):
        return self.client.get("/", {}).read_exactly(5)


@pytest.fixture
def server(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Server(listener)
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        yield server


@pytest.mark.parametrize("reply", [PLAIN, CHUNKED], ids=["plain", "chunked"])
def test_a_reply_cut_anywhere_is_a_fault(server, reply):
    for length in range(len(reply.removesuffix(b"\r\n\r\n"))):
        server.reply = reply[:length]
        with pytest.raises(RETRIED):
            server.get()
    server.reply = reply
    assert [server.get(), server.get()] == [b"hello"] * 2  # the second meets a closed connection


@pytest.mark.parametrize("reply", [PLAIN, CHUNKED], ids=["plain", "chunked"])
def test_a_connection_is_kept_only_after_a_whole_reply_and_not_for_long(server, monkeypatch, reply):
    server.reply, server.stays = reply, True
    assert [server.get(), server.get(), server.accepted] == [b"hello", b"hello", 1]
    server.client.get("/", {}).close()
    assert [server.get(), server.accepted] == [b"hello", 2]
    monkeypatch.setattr(transport, "_IDLE_SECONDS", 0)
    assert [server.get(), server.accepted] == [b"hello", 3]


def test_damaged_replies_raise_only_what_is_retried(server):
    draws, faults = random.Random(0), 0
    for reply in [PLAIN, CHUNKED] * 200:
        place = draws.randrange(len(reply))
        server.reply = reply[:place] + draws.randbytes(draws.randrange(3)) + reply[place + 1 :]
        try:
            server.get()
        except RETRIED:
            faults += 1
    assert 100 < faults < 400
    server.reply = b"HTTP/1.1 200 OK\r\n" + b"a: b\r\n" * 20_000 + PLAIN
    with pytest.raises(RETRIED):
        server.get()


def trickle(start):
    def endless():
        yield start
        while True:
            time.sleep(0.02)
            yield b"x"

    return endless


ODD_REPLIES = {
    "a head that trickles": trickle(b"HTTP/1.1 206 OK\r\nServer: "),
    "an error that trickles": trickle(b"HTTP/1.1 503 No\r\nContent-Length: 99999\r\n\r\n"),
    "a huge length": HEAD + b"Content-Length: %d\r\n\r\nhello" % (1 << 46),
    "a huge error": b"HTTP/1.1 503 No\r\nContent-Length: %d\r\n\r\n" % (1 << 46),
    "a huge chunk": HEAD + b"Transfer-Encoding: chunked\r\n\r\nffffffffffff\r\nhello!",
    "another object's reply": PLAIN.replace(b" x ", b"y").replace(b"hello", b"other"),
}


@pytest.mark.parametrize("name", ODD_REPLIES)
def test_an_odd_reply_is_dropped_and_the_request_tried_again(server, monkeypatch, clock, name):
    monkeypatch.setenv("FEEDLINE_S3_TIMEOUT", "0.2")
    server.replies = [ODD_REPLIES[name]]
    assert S3Blob("s3://bucket/x", 5, "x").read(0, 5) == b"hello"
    assert clock.pauses


def test_a_reply_that_is_sent_twice_does_not_answer_the_next_request(server, clock):
    server.stays = True
    server.replies = [PLAIN.replace(b"hello", b"first") * 2]
    assert storage.read_bytes("s3://bucket/one") == b"first"
    assert storage.read_bytes("s3://bucket/two") == b"hello"


@pytest.mark.parametrize(
    "action", [lambda path: S3Blob(path, 99999, "x").read(0, 99999), storage.list_blobs]
)
def test_a_body_that_trickles_keeps_to_the_time_limits(server, monkeypatch, action):
    monkeypatch.setenv("FEEDLINE_S3_TIMEOUT", "0.1")
    monkeypatch.setenv("FEEDLINE_S3_PATIENCE", "0.01")
    server.reply = trickle(b"HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n")
    with pytest.raises(FeedlineError, match=r"gave up .*(too slowly|timed out)"):
        action("s3://bucket/x")


def test_a_listing_that_never_advances_is_an_error(server, clock):
    page = (
        b"<ListBucketResult><IsTruncated>true</IsTruncated>"
        b"<NextContinuationToken>same</NextContinuationToken></ListBucketResult>"
    )
    server.reply = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(page), page)
    with pytest.raises(FeedlineError, match="where it goes on"):
        storage.list_blobs("s3://bucket/x")


def test_a_proxy_of_the_environment_gets_the_whole_url_and_its_password(server, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{unused.getsockname()[1]}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name)
        monkeypatch.setenv("http_proxy", server.endpoint.replace("//", "//me:word@"))
        assert storage.read_bytes("s3://bucket/x") == b"hello"
    assert server.requests[0].startswith(f"GET {endpoint}/bucket/x ".encode())
    assert b"Proxy-Authorization: Basic bWU6d29yZA==" in server.requests[0]
