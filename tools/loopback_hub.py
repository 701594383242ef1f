"""A folder served on loopback as the Hub serves a release: its listing, its redirects and its limits."""

import hashlib
import json
import re
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from math import ceil, inf
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

REPO = "acme/model"
COMMIT = "c0ffee" + "0" * 34
TAG = "v1"
TOKEN = "hf_test"
_BURST = 1 << 18  # Bytes that are sent between two looks at the clock.


class Limits(NamedTuple):
    latency: float = 0  # Seconds for a round trip. A new connection takes two more.
    link: float = inf  # Bytes a second, over all connections.
    connection: float = inf  # Bytes a second, on each.
    resolves: int = 3000  # In each window, as for a user with no token.
    window: float = 300
    url_lifetime: float = 3600


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, object] = {}
    body: bytes = b""
    file: Path | None = None  # Its bytes `part` are sent after the body.
    part: range = range(0)


class Request(NamedTuple):
    kind: str  # listing, resolve or storage
    file: str


class _Grant(NamedTuple):
    file: str
    expires: float
    only_range: str | None  # The Hub signs a URL for whatever range was named when it was resolved.


@dataclass
class LoopbackHub:
    """`interfere` sees every reply first, and may change it. If it returns None, the connection is dropped."""

    folder: Path
    limits: Limits = field(default_factory=Limits)
    interfere: Callable[[Request, Reply], Reply | None] = lambda request, reply: reply
    publishes_hashes: bool = True
    redirects: bool = True  # A mirror may serve large files itself.
    requests: Counter[Request] = field(default_factory=Counter)
    served: Counter[str] = field(default_factory=Counter)  # Bytes, by file.
    grants: dict[str, _Grant] = field(default_factory=dict)  # By signature.
    proxied: Counter[str] = field(default_factory=Counter)  # It serves as a proxy to itself, too. By origin.
    url: str = ""
    _storage_url: str = ""
    _resolves_by_window: Counter[int] = field(default_factory=Counter)
    _link_is_free_at: float = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @contextmanager
    def serving(self) -> Iterator[LoopbackHub]:
        """The Hub and its storage have different ports, and so are different origins."""
        with ExitStack() as stack:
            urls = []
            for _ in range(2):
                server = stack.enter_context(_Server(("127.0.0.1", 0), _Handler))
                server.hub = self
                threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
                stack.callback(server.shutdown)
                urls.append(f"http://127.0.0.1:{server.server_port}")
            self.url, self._storage_url = urls
            yield self

    def environment(self, home: Path) -> dict[str, str]:
        """Points a new process at it."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN": TOKEN,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }

    def answer(self, path: str, headers: Any) -> Reply | None:
        if absolute := re.fullmatch("(http://[^/]+)(.*)", path):
            self.proxied[absolute[1]] += 1
            path = absolute[2]
        if signed := re.fullmatch(r"/storage/(.+)\?Signature=(\w+)", path):
            request = Request("storage", signed[1])
            reply = self._from_storage(self.grants.get(signed[2]), headers)
        elif path.startswith(f"/api/models/{REPO}"):
            request = Request("listing", "")
            reply = self._listing(path)
        else:
            request = Request("resolve", path.removeprefix(f"/{REPO}/resolve/{COMMIT}/"))
            reply = self._over_the_limit() or self._resolved(request.file, headers["Range"])
        if request.kind != "storage" and headers["Authorization"] != f"Bearer {TOKEN}":
            reply = Reply(401, {"X-Error-Code": "RepoNotFound"})
        with self._lock:
            self.requests[request] += 1
        return self.interfere(request, reply)

    def wait_to_send(self, file: str, nbytes: int, not_before: float) -> None:
        """Until the link has carried what was sent before."""
        with self._lock:
            self.served[file] += nbytes
            start = max(self._link_is_free_at, time.monotonic())
            self._link_is_free_at = start + nbytes / self.limits.link
        time.sleep(max(0, max(start, not_before) - time.monotonic()))

    def listed_files(self) -> list[dict[str, Any]]:
        paths = sorted(self.folder.iterdir())
        if not self.publishes_hashes:
            return [{"rfilename": path.name} for path in paths]
        return [_listed(path, path.stat().st_mtime_ns) for path in paths]

    def _listing(self, path: str) -> Reply:
        revision = re.search(r"/revision/(\w+)", path)
        if revision and revision[1] not in (TAG, COMMIT):
            return Reply(404, {"X-Error-Code": "RevisionNotFound"})
        return Reply(200, body=json.dumps({"id": REPO, "sha": COMMIT, "siblings": self.listed_files()}).encode())

    def _over_the_limit(self) -> Reply | None:
        window, into_window = divmod(time.monotonic(), self.limits.window)
        with self._lock:
            self._resolves_by_window[int(window)] += 1
            if self._resolves_by_window[int(window)] <= self.limits.resolves:
                return None
        return Reply(429, {"RateLimit": f'"resolvers";r=0;t={ceil(self.limits.window - into_window)}'})

    def _resolved(self, file: str, asked_range: str | None) -> Reply:
        path = self.folder / file
        if not (self.redirects and _is_large(path)):
            return _contents(path, asked_range)
        signature = secrets.token_hex()
        self.grants[signature] = _Grant(file, time.monotonic() + self.limits.url_lifetime, asked_range)
        location = f"{self._storage_url}/storage/{file}?Signature={signature}"
        return Reply(302, {"Location": location, "X-Linked-Size": path.stat().st_size})

    def _from_storage(self, grant: _Grant | None, headers: Any) -> Reply:
        if "Authorization" in headers:
            return Reply(400, body=b"A token must not leave the Hub")
        if grant is None or grant.expires < time.monotonic() or grant.only_range not in (None, headers["Range"]):
            return Reply(403)
        return _contents(self.folder / grant.file, headers["Range"])


def _is_large(path: Path) -> bool:
    return path.suffix == ".safetensors"


@cache
def _listed(path: Path, _modified: int) -> dict[str, Any]:
    size = path.stat().st_size
    entry = {"rfilename": path.name, "size": size}
    if not _is_large(path):
        return entry | {"blobId": hashlib.sha1(b"blob %d\0%b" % (size, path.read_bytes())).hexdigest()}
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    return entry | {"blobId": "0" * 40, "lfs": {"size": size, "sha256": sha256, "pointerSize": 135}}


def _contents(path: Path, asked_range: str | None) -> Reply:
    size = path.stat().st_size
    if asked_range is None:
        return Reply(200, file=path, part=range(size))
    first, last = map(int, re.findall(r"\d+", asked_range))
    part = range(size)[first : last + 1]
    if not part:
        return Reply(416)
    return Reply(206, {"Content-Range": f"bytes {part[0]}-{part[-1]}/{size}"}, file=path, part=part)


class _Server(ThreadingHTTPServer):
    hub: LoopbackHub
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        time.sleep(2 * self.server.hub.limits.latency)
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        hub = self.server.hub
        time.sleep(hub.limits.latency)
        reply = hub.answer(unquote(self.path), self.headers)
        if reply is None:
            self.close_connection = True
            return
        length = len(reply.body) + len(reply.part)
        headers: dict[str, object] = {"Content-Length": length, **reply.headers}
        self.send_response(reply.status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.close_connection = headers["Content-Length"] != length
        if self.command == "GET":
            self.wfile.write(reply.body)
            if reply.file:
                self._send(reply.file, reply.part)

    do_HEAD = do_GET

    def _send(self, path: Path, part: range) -> None:
        hub = self.server.hub
        began = time.monotonic()
        with path.open("rb") as file:
            for start in part[::_BURST]:
                count = min(_BURST, part.stop - start)
                hub.wait_to_send(path.name, count, began + (start - part.start) / hub.limits.connection)
                self.connection.sendfile(file, start, count)

    def log_message(self, *_: Any) -> None:
        pass
