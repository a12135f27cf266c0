"""A real S3 server on loopback, and a proxy before it that fails on demand. tests/conftest.py offers the fixtures."""

import os
import socket
import subprocess
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import fsspec
import pytest

MINIO = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hdtrain/minio/bin/minio"
KEY, SECRET = "dummy-key", "dummy-secret"


def client_environment(port):
    """No setting of the machine's own may send a client elsewhere."""
    endpoint = f"http://127.0.0.1:{port}"
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "false",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": "",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }


def _is_ready(port):
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


@contextmanager
def serving(folder):
    """The port of a server that keeps its objects in `folder`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "objects").mkdir(parents=True)
    environment = {"HOME": str(folder), "MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    environment |= dict.fromkeys(("MINIO_BROWSER", "MINIO_UPDATE", "MINIO_CALLHOME_ENABLE"), "off")
    environment["MINIO_CI_CD"] = "1"  # small buffers, and any disk
    command = [MINIO, "server", "--quiet", "--address", f"127.0.0.1:{port}", folder / "objects"]
    with open(folder / "log", "w") as log:
        server = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while not _is_ready(port):
            assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()
            time.sleep(0.05)
        yield port
    finally:
        server.kill()
        server.wait()


@dataclass(frozen=True)
class Bucket:
    port: int
    name: str

    @classmethod
    def create(cls, port):
        bucket = cls(port, f"test-{uuid.uuid4().hex[:12]}")
        bucket.fs.mkdir(bucket.name)
        return bucket

    @property
    def url(self):
        return f"s3://{self.name}"

    @property
    def environment(self):
        return client_environment(self.port)

    @property
    def fs(self):
        """The test's own client: it passes no proxy, and remembers no listing."""
        options = {"client_kwargs": {"region_name": "us-east-1"}, "use_listings_cache": False}
        return fsspec.filesystem("s3", endpoint_url=f"http://127.0.0.1:{self.port}", key=KEY, secret=SECRET, **options)

    def write(self, key, content):
        self.fs.pipe_file(f"{self.name}/{key}", content.encode() if isinstance(content, str) else content)
        return f"{self.url}/{key}"

    def upload(self, folder, key):
        files = (file for file in Path(folder).rglob("*") if file.is_file())
        self.fs.pipe({f"{self.name}/{key}/{file.relative_to(folder)}": file.read_bytes() for file in files})
        return f"{self.url}/{key}"


class Proxy:
    """Passes connections on to a port of loopback. Its attributes may be set at any time."""

    def __init__(self, target):
        self.refusing = False  # resets every connection, also those that are open
        self.rate = None  # bytes a second, over all connections and both directions
        self.cut_after = None  # bytes in one direction of one connection
        self.cuts_left = 1
        self.requests = []  # the first line of each
        self.uploaded = self.downloaded = 0
        self._target, self._turn, self._open = target, threading.Lock(), []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.environment = client_environment(self.port)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._end(self._listener, *self._open)
        for each in (self._listener, *self._open):
            each.close()

    @staticmethod
    def _end(*sockets):
        for each in sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._target))
                self._open += [client, server]
                for ends in ((client, server, True), (server, client, False)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, sink, is_upload):
        passed = 0
        with suppress(OSError):
            while (data := source.recv(2**16)) and not self.refusing:
                if is_upload and data.startswith((b"GET /", b"HEAD /", b"PUT /", b"POST /", b"DELETE /")):
                    self.requests.append(data.partition(b"\r\n")[0].decode(errors="replace"))
                with self._turn:
                    is_cut = self.cut_after is not None and self.cuts_left and passed + len(data) > self.cut_after
                    if is_cut:
                        self.cuts_left -= 1
                        data = data[: max(0, self.cut_after - passed)]
                    if rate := self.rate:
                        time.sleep(len(data) / rate)
                    self.uploaded += len(data) * is_upload
                    self.downloaded += len(data) * (not is_upload)
                sink.sendall(data)
                passed += len(data)
                if is_cut:
                    break
        self._end(source, sink)


def use_environment(monkeypatch, environment):
    """For this process and those that it starts. fsspec keeps its clients, and each has read the environment once."""
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    fsspec.get_filesystem_class("s3").clear_instance_cache()


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    if not MINIO.exists():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs `.ci/minio install`")
    with serving(tmp_path_factory.mktemp("minio")) as port:
        yield port


@pytest.fixture
def bucket(minio, monkeypatch):
    """A new one. The environment leads to its server."""
    use_environment(monkeypatch, client_environment(minio))
    return Bucket.create(minio)


@pytest.fixture
def hasty(monkeypatch):
    """The libraries' own retries take many seconds, and so hide ours."""
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)


@pytest.fixture
def proxy(bucket, monkeypatch):
    """The environment leads through it to the server of `bucket`."""
    proxy = Proxy(bucket.port)
    use_environment(monkeypatch, proxy.environment)
    yield proxy
    proxy.close()
