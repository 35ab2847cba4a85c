"""Credentials, region, endpoint and trust come from where AWS users keep them."""

import contextlib
import datetime
import json
import logging
import pickle
import re
import socket
import ssl
import threading
import traceback

import pytest
import trustme
from support.proxy import Answer, Proxy, first
from support.s3_server import KEY_ID, SECRET_KEY

from feedline import FeedlineError, storage
from feedline.storage import s3_bucket

pytestmark = pytest.mark.usefixtures("clock")

ONE_BYTE = Answer(206, headers={"etag": '"1"', "content-range": "bytes 0-0/1"}, body=b"x")


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """These tests change where clients look, and a bug must not take a request off the machine."""
    resolve = socket.getaddrinfo

    def checked(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"a request was meant for {host}")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", checked)


@pytest.fixture
def aws(tmp_path, monkeypatch):
    """A ~/.aws folder, and no keys in the environment."""
    for name in ["ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "DEFAULT_REGION"]:
        monkeypatch.delenv(f"AWS_{name}")
    for name in ["CONFIG_FILE", "SHARED_CREDENTIALS_FILE"]:
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".aws").mkdir()
    return tmp_path / ".aws"


def keys(profile, key_id=KEY_ID):
    return f"[{profile}]\naws_access_key_id = {key_id}\naws_secret_access_key = {SECRET_KEY}\n"


def signer(request):
    """The access key and the region of a request's signature."""
    return re.search(r"Credential=([^/]+)/\d+/([^/]+)", request.headers["authorization"]).groups()


def test_a_profile_gives_keys_region_and_endpoint(s3, aws, monkeypatch):
    with Proxy(s3.endpoint) as proxy:
        (aws / "credentials").write_text(keys("default", "other") + keys("lab"))
        (aws / "config").write_text(
            f"[profile lab]\nregion = eu-west-3\nendpoint_url = {proxy.endpoint}\n"
        )
        monkeypatch.setenv("AWS_PROFILE", "lab")
        monkeypatch.delenv("AWS_ENDPOINT_URL")
        assert storage.read_bytes(s3.put("x", b"content")) == b"content"
    assert [signer(request) for request in proxy.requests] == [(KEY_ID, "eu-west-3")]


def test_aws_region_comes_before_the_default_region(s3, proxy, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "eu-west-3")
    storage.write_bytes(f"{s3.url}/x", b"content")
    assert storage.read_bytes(f"{s3.url}/x") == b"content"
    assert [signer(request)[1] for request in proxy.requests] == ["eu-west-3"] * 2


def test_an_unknown_profile_is_named(s3, aws, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(FeedlineError, match=r"profile \(absent\) could not be found"):
        storage.read_bytes(f"{s3.url}/x")


@pytest.mark.parametrize("how", ["no credentials", "asked for"])
def test_a_public_bucket_is_read_unsigned(s3, proxy, request, monkeypatch, how):
    statement = {
        "Effect": "Allow",
        "Principal": {"AWS": ["*"]},
        "Action": ["s3:GetObject", "s3:ListBucket"],
        "Resource": [f"arn:aws:s3:::{s3.name}", f"arn:aws:s3:::{s3.name}/*"],
    }
    policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
    path = s3.put("x", b"content")
    s3.client.put_bucket_policy(Bucket=s3.name, Policy=policy)
    if how == "asked for":
        monkeypatch.setenv("AWS_NO_SIGN_REQUEST", "1")
    else:
        request.getfixturevalue("aws")
    assert storage.glob(f"{s3.url}/*") == [path]
    assert storage.read_bytes(path) == b"content"
    assert not any("authorization" in sent.headers for sent in proxy.requests)


def test_a_private_bucket_without_credentials_says_what_to_set(s3, aws):
    with pytest.raises(FeedlineError, match=r"/x: .*unsigned.*AWS_PROFILE"):
        storage.read_bytes(s3.put("x", b"content"))


class Issuer:
    """Plays STS, a container's credential service and an S3 that takes only the newest key."""

    def __init__(self):
        self.issued = 0
        self.is_down = False

    def __call__(self, request):
        if request.method == "POST" or request.path == "/credentials":
            return Answer(503) if self.is_down else self._issue(request)
        token = request.headers.get("x-amz-security-token")
        newest = (f"KEY{self.issued}", f"hush-token-{self.issued}")
        return ONE_BYTE if (signer(request)[0], token) == newest else Answer(400, "ExpiredToken")

    def _issue(self, request):
        self.issued += 1
        soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=5)
        fields = {
            "AccessKeyId": f"KEY{self.issued}",
            "SecretAccessKey": f"hush-secret-{self.issued}",
            "SessionToken": f"hush-token-{self.issued}",
            "Expiration": soon.isoformat(),
        }
        if request.method == "GET":
            return Answer(200, body=json.dumps(fields | {"Token": fields["SessionToken"]}).encode())
        action = re.search(r"Action=(\w+)", request.body.decode())[1]
        xml = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
        for tag in ("Credentials", f"{action}Result", f"{action}Response"):
            xml = f"<{tag}>{xml}</{tag}>"
        return Answer(200, body=xml.encode())


@pytest.fixture(params=["assumed role", "web identity", "container"])
def issuer(request, aws, proxy, monkeypatch):
    """Its credentials are near their end on arrival, so each new signature renews them."""
    role = "[default]\nregion = us-east-1\nrole_arn = arn:aws:iam::123456789012:role/trainer\n"
    if request.param == "assumed role":
        (aws / "credentials").write_text(keys("base"))
        (aws / "config").write_text(role + "source_profile = base\n")
    elif request.param == "web identity":
        (aws / "token").write_text("hush-identity")
        (aws / "config").write_text(role + f"web_identity_token_file = {aws}/token\n")
    else:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{proxy.endpoint}/credentials")
        monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(s3_bucket, "_SIGNATURE_SECONDS", 0)
    proxy.fault = Issuer()
    return proxy.fault


def test_a_roles_credentials_are_renewed_and_stay_secret(s3, proxy, issuer, caplog):
    caplog.set_level(logging.DEBUG)
    blob = storage.open_blob(f"{s3.url}/x")
    before = issuer.issued
    assert [blob.read(0, 1) for _ in range(3)] == [b"x"] * 3
    assert issuer.issued >= before + 3
    assert Answer(400, "ExpiredToken") not in [request.fault for request in proxy.requests]
    assert "127.0.0.1" in caplog.text
    assert "hush" not in caplog.text + str(pickle.dumps(blob)) + repr(blob)


def test_an_outage_of_the_credential_service_is_sat_out(s3, proxy, issuer, clock):
    blob = storage.open_blob(f"{s3.url}/x")

    def down_for_a_while(request):
        issuer.is_down = sum(clock.pauses) < 1
        return issuer(request)

    proxy.fault = down_for_a_while
    assert blob.read(0, 1) == b"x"
    assert Answer(503) in [request.fault for request in proxy.requests]


@pytest.mark.parametrize("answer", [Answer(400, "ExpiredToken"), Answer(403, "InvalidAccessKeyId")])
def test_keys_that_another_tool_rotates_are_read_again(s3, proxy, aws, clock, answer):
    def rotate(key_id):
        (aws / "credentials").write_text(keys("default", key_id))
        proxy.fault = lambda request: ONE_BYTE if signer(request)[0] == key_id else answer

    rotate("FIRST")
    blob = storage.open_blob(f"{s3.url}/x")
    rotate("SECOND")
    assert blob.read(0, 1) == b"x"
    clock.sleep(3600)
    rotate("THIRD")
    assert storage.read_bytes(f"{s3.url}/another") == b"x"


def test_credentials_that_are_expired_at_the_start_are_refused_at_once(s3, proxy, clock):
    proxy.fault = lambda request: Answer(400, "ExpiredToken")
    with pytest.raises(FeedlineError, match="credentials have expired"):
        storage.open_blob(f"{s3.url}/x")
    assert not clock.pauses


def test_a_credential_process_is_run_and_its_failure_reported(s3, aws):
    found = {"Version": 1, "AccessKeyId": KEY_ID, "SecretAccessKey": SECRET_KEY}
    (aws / "config").write_text(f"[default]\ncredential_process = cat {aws}/keys.json\n")
    path = s3.put("x", b"content")
    with pytest.raises(FeedlineError, match=r"custom-process.*keys\.json"):
        storage.read_bytes(path)
    (aws / "keys.json").write_text(json.dumps(found))
    assert storage.read_bytes(path) == b"content"


@pytest.mark.parametrize("action", [storage.read_bytes, storage.glob, storage.remove])
def test_a_secret_with_a_line_break_is_refused_and_not_shown(s3, monkeypatch, action):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hush\n")
    with pytest.raises(FeedlineError, match="line break") as caught:
        action(f"{s3.url}/x")
    assert "hush" not in "".join(traceback.format_exception(caught.value))


def test_a_secret_in_a_path_is_refused_and_not_shown():
    with pytest.raises(FeedlineError, match="holds credentials") as caught:
        storage.as_path("s3://KEY:hush/hush@bucket/x")
    assert "hush" not in str(caught.value)
    assert storage.as_path("s3://bucket/at 10:30@home") == "s3://bucket/at 10:30@home"


def test_a_bucket_in_another_region_is_followed_once(s3, proxy):
    moved = Answer(301, "PermanentRedirect", {"x-amz-bucket-region": "ap-south-1"})
    proxy.fault = lambda request: None if signer(request)[1] == "ap-south-1" else moved
    blob = storage.open_blob(s3.put("x", b"content"))
    assert [blob.read(n, 1) for n in range(3)] == [b"c", b"o", b"n"]
    assert [request.fault for request in proxy.requests] == [moved, None, None, None, None]


def test_a_server_that_admits_only_boto3_admits_our_gets(s3, proxy):
    def only_boto3(request):
        return None if "Boto3" in request.headers["user-agent"] else Answer(403, "AccessDenied")

    proxy.fault = only_boto3
    blob = storage.open_blob(s3.put("x", bytes(range(30))))
    assert b"".join(blob.read(n, 1) for n in range(30)) == bytes(range(30))
    assert not any(request.fault for request in proxy.requests)


def test_a_burst_of_refusals_costs_one_more_request_each(s3, proxy):
    blob = storage.open_blob(s3.put("x", bytes(range(30))))
    for number in range(20):
        proxy.fault = first(1, Answer(403, "AccessDenied"))
        assert blob.read(number, 1) == bytes([number])
    assert len(proxy.requests) == 1 + 2 * 20


def test_https_trusts_only_the_named_authority(s3, tmp_path, monkeypatch, clock):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with Proxy(s3.endpoint, tls=tls) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        for action in (storage.read_bytes, storage.remove):
            with pytest.raises(FeedlineError, match=r"CERTIFICATE_VERIFY_FAILED.*AWS_CA_BUNDLE"):
                action(f"{s3.url}/x")
        assert not clock.pauses
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        storage.write_bytes(f"{s3.url}/x", b"content")
        assert storage.read_bytes(f"{s3.url}/x") == b"content"


def _tunnel(listener, heads, port):
    """Serve one CONNECT, always to `port` on this machine."""

    def relay(source, target):
        with contextlib.suppress(OSError):
            while content := source.recv(1 << 16):
                target.sendall(content)

    with listener.accept()[0] as client, socket.create_connection(("127.0.0.1", port)) as server:
        heads.append(client.recv(4096).decode())
        client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        threading.Thread(target=relay, args=(client, server), daemon=True).start()
        relay(server, client)


def test_https_goes_through_the_environments_proxy(s3, tmp_path, monkeypatch):
    authority, tls, heads = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    path = s3.put("x", b"content")
    with Proxy(s3.endpoint, tls=tls) as server, socket.create_server(("127.0.0.1", 0)) as listener:
        port = int(server.endpoint.rpartition(":")[2])
        threading.Thread(target=_tunnel, args=(listener, heads, port), daemon=True).start()
        monkeypatch.setenv("https_proxy", f"http://me:word@127.0.0.1:{listener.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name)
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        assert [storage.read_bytes(path), storage.read_bytes(path)] == [b"content"] * 2
    assert heads[0].startswith(f"CONNECT 127.0.0.1:{port} ")
    assert "Proxy-Authorization: Basic bWU6d29yZA==" in heads[0]
    assert not any("proxy-authorization" in request.headers for request in server.requests)
