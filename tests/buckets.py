"""Servers on this machine's loopback: moto's S3, a file server, and a proxy that counts, delays and breaks requests."""

import email.utils
import http.client
import logging
import os
import re
import secrets
import socket
import struct
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import pytest

SECRET_KEY = "secret-key-of-the-tests"


def aws_environment(endpoint):
    """The settings with which a client reaches `endpoint`, and looks nowhere else for keys."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "key-id-of-the-tests",
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": "/nonexistent/config",
        "AWS_SHARED_CREDENTIALS_FILE": "/nonexistent/credentials",
        "NO_PROXY": "*",
        "no_proxy": "*",
    }


def make_bucket(endpoint, name=None):
    """Make a bucket on a moto server, and return its URL."""
    name = name or f"bucket-{secrets.token_hex(6)}"
    connection = http.client.HTTPConnection(urlsplit(endpoint).netloc)
    connection.request("PUT", f"/{name}")
    assert connection.getresponse().status == 200
    connection.close()
    return f"s3://{name}"


def upload(folder, prefix_url):
    """Copy a folder's files under a prefix, and return the prefix."""
    from framebank.pipeline.remote import objects

    for path in sorted(Path(folder).rglob("*")):
        if path.is_file():
            objects.write(f"{prefix_url.rstrip('/')}/{path.relative_to(folder)}", path)
    return prefix_url


def refusal(status, code):
    """An error as S3 and Azure send it."""
    return status, {}, f"<Error><Code>{code}</Code></Error>".encode()


def write_keys(path, key_id):
    """Write a file of AWS credentials in place, as the tools that renew keys do."""
    Path(path).write_text(f"[default]\naws_access_key_id = {key_id}\naws_secret_access_key = {SECRET_KEY}\n")


class Request(NamedTuple):
    method: str
    path: str
    """With the query, as it was sent."""
    headers: dict[str, str]
    """By names in lower case."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        server = self.server
        request = Request(self.command, self.path, {name.lower(): value for name, value in self.headers.items()})
        sent = self.rfile.read(int(request.headers.get("content-length", 0)))
        fault = server.note(request)
        time.sleep(server.latency)
        if isinstance(fault, int):
            status, headers, body = fault, {}, b""
        elif isinstance(fault, tuple):
            (status, headers, body), fault = fault, None
        elif fault in ("reset", "stall"):
            return self._break_off(fault)
        else:
            status, headers, body = server.answer(request, sent)
        if fault == "lost":
            return self._break_off(fault)
        headers = {"content-length": len(body)} | headers
        self.send_response_only(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        body = b"" if self.command == "HEAD" else body[: len(body) // 2] if fault else body
        with server.lock:
            server.bytes_sent += len(body)
        self.wfile.write(body)
        if fault == "stalled body":
            server.closed.wait(60)
        self.close_connection |= bool(fault) or headers["content-length"] is None

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _break_off(self, fault):
        if fault == "stall":
            self.server.closed.wait(60)
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True


class Server(ThreadingHTTPServer):
    """It keeps its `requests`, counts the `bytes_sent` in bodies, waits `latency` seconds, and can `fail`."""

    request_queue_size = 256

    def __init__(self, host="127.0.0.1"):
        super().__init__((host, 0), _Handler)
        self.url = f"http://{host}:{self.server_port}"
        self.latency = 0.0
        self.lock, self.closed = threading.Lock(), threading.Event()
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def server_bind(self):
        # HTTPServer would look up the host's name.
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def reset(self):
        """Forget the counts and the faults."""
        self.requests, self.bytes_sent, self._faults = [], 0, []

    def fail(self, fault, matching="", times=float("inf"), after=0):
        """Spoil the requests in whose `METHOD /path?query` a pattern is found, but for the first `after` of them.

        A fault is a status, "reset", "stall", "short" (half the body), "stalled body", or "lost" (done, not answered).
        It can also be a whole answer, as `refusal` makes.
        """
        self._faults.append({"fault": fault, "matching": matching, "after": after, "until": after + times, "seen": 0})

    def note(self, request):
        with self.lock:
            self.requests.append(request)
            for rule in self._faults:
                if re.search(rule["matching"], f"{request.method} {unquote(request.path)}"):
                    rule["seen"] += 1
                    if rule["after"] < rule["seen"] <= rule["until"]:
                        return rule["fault"]

    def __exit__(self, *_):
        self.closed.set()
        self.shutdown()
        self.server_close()


class Proxy(Server):
    """Passes requests on to another server. If `valid_key` is set, it returns the only key id that has not expired."""

    def __init__(self, upstream, host="127.0.0.1"):
        self._upstream = urlsplit(upstream).netloc
        self.valid_key, self.refused = None, 0
        super().__init__(host)

    def answer(self, request, sent):
        if self.valid_key and f"Credential={self.valid_key()}/" not in request.headers.get("authorization", ""):
            self.refused += 1
            return refusal(400, "ExpiredToken")
        connection = http.client.HTTPConnection(self._upstream)
        try:
            connection.request(request.method, request.path, sent, request.headers)
            answer = connection.getresponse()
            headers = {name.lower(): value for name, value in answer.getheaders()}
            return answer.status, headers | {"connection": None, "transfer-encoding": None}, answer.read()
        finally:
            connection.close()


class FileServer(Server):
    """Serves a folder, with ranges and ETags. It also lists each subfolder as S3 lists a bucket, far faster than moto.

    `lacks` may hold "ranges", "HEAD", "etag", "last-modified" and "content-length". `redirects` maps paths to URLs.
    `allows` takes a request, and says whether it is served.
    """

    def __init__(self, folder, host="127.0.0.1"):
        self.folder = Path(folder)
        self.lacks, self.redirects, self.allows = set(), {}, lambda request: True
        self._keys = []
        super().__init__(host)

    def answer(self, request, sent):
        name, _, query = request.path.partition("?")
        path, query = self.folder / unquote(name).lstrip("/"), dict(parse_qsl(query))
        if request.method in self.lacks or not self.allows(request):
            return 403, {}, b""
        if target := self.redirects.get(request.path):
            return 302, {"location": target}, b""
        if "list-type" in query:
            return self._listing(path, query)
        if not path.is_file():
            return 404, {}, b""
        status = path.stat()
        headers = {"etag": _etag(status), "last-modified": email.utils.formatdate(status.st_mtime, usegmt=True)}
        if request.headers.get("if-match", headers["etag"]) != headers["etag"]:
            return 412, {}, b""
        headers |= dict.fromkeys(self.lacks & {"etag", "last-modified", "content-length"})
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("range", ""))
        if not span or "ranges" in self.lacks:
            return 200, headers, path.read_bytes()
        first, last = int(span[1]), min(int(span[2] or status.st_size), status.st_size - 1)
        if first > last:
            return 416, headers | {"content-range": f"bytes */{status.st_size}"}, b""
        with path.open("rb") as file:
            body = os.pread(file.fileno(), last + 1 - first, first)
        return 206, headers | {"content-range": f"bytes {first}-{last}/{status.st_size}"}, body

    def _listing(self, bucket, query):
        if not bucket.is_dir():
            return 404, {}, b"<Error><Code>NoSuchBucket</Code></Error>"
        if "continuation-token" not in query:
            paths = (os.path.join(folder, name) for folder, _, names in os.walk(bucket) for name in names)
            self._keys = sorted(path.removeprefix(f"{bucket}/") for path in paths)
        after = query.get("continuation-token") or query.get("start-after", "")
        keys = [key for key in self._keys if key > after and key.startswith(query.get("prefix", ""))]
        body = "".join(
            f"<Contents><Key>{escape(key)}</Key><Size>{status.st_size}</Size><ETag>{_etag(status)}</ETag>"
            "<LastModified>2020-01-01T00:00:00.000Z</LastModified></Contents>"
            for key, status in ((key, os.stat(f"{bucket}/{key}")) for key in keys[:1000])
        )
        if len(keys) > 1000:
            body += f"<NextContinuationToken>{escape(keys[999])}</NextContinuationToken>"
        return 200, {}, f"<ListBucketResult>{body}</ListBucketResult>".encode()


def _etag(status):
    return f'"{status.st_mtime_ns:x}-{status.st_size:x}"'


@pytest.fixture(scope="session")
def moto():
    """The address of moto's S3 server."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def aws(monkeypatch):
    """A function that points this process and its children at an S3 endpoint."""

    def use(endpoint):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in aws_environment(endpoint).items():
            monkeypatch.setenv(name, value)

    return use


@pytest.fixture
def s3(moto, aws):
    """The URL of a new, empty bucket, without a closing slash."""
    aws(moto)
    return make_bucket(moto)


@pytest.fixture
def proxy(moto, s3, aws):
    """A `Proxy` through which all requests for `s3` go."""
    with Proxy(moto) as server:
        aws(server.url)
        yield server


@pytest.fixture
def web(tmp_path, monkeypatch):
    """A `FileServer` for the new, empty folder `web.folder`."""
    monkeypatch.setenv("no_proxy", "*")
    (tmp_path / "served").mkdir()
    with FileServer(tmp_path / "served") as server:
        yield server


@pytest.fixture
def quick_retries(monkeypatch):
    """Three attempts at each request, and a second of silence is a stall."""
    monkeypatch.setenv("FRAMEBANK_NETWORK_RETRIES", "2")
    monkeypatch.setenv("FRAMEBANK_NETWORK_TIMEOUT", "1")
