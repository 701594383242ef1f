"""The part of the Hub that uploads use, on loopback. Routes and payloads follow huggingface_hub 2.9's source."""

import base64
import hashlib
import json
import os
import re
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

TOKEN = "hf_test"
SIGNATURE = "s1gnature"  # In every storage URL. It lets its holder write there.
REPO = r"([\w.-]+/[\w.-]+)"
REVISION = r"(main|refs/pr/\d+)"
MOST_FILES_IN_A_COMMIT = 100
DATE = "2026-01-01T00:00:00.000Z"


def use_environment(variables):
    """For a fresh process: huggingface_hub reads its address when it is imported."""
    assert "huggingface_hub" not in sys.modules
    os.environ.update(variables)
    from orcasaq.source.hub import retrying

    retrying.PATIENCE = 1


def printed_failure(function, *arguments):
    """A call's error as Python prints it, with its chain, which is lost on the way out of a worker process."""
    try:
        function(*arguments)
    except Exception:
        return traceback.format_exc()
    return None


def is_large(path):
    return path.endswith((".safetensors", ".png"))


def oid(path, data):
    if is_large(path):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


@dataclass
class Repo:
    """Its files at the last commit, by path."""

    files: dict = field(default_factory=dict)
    private: bool = True
    commits: int = 0
    titles: dict = field(default_factory=dict)  # By commit's number.
    pull_requests: list = field(default_factory=list)  # Each is a Repo too.
    status: str = "open"  # Of a pull request.
    history: list = field(default_factory=list)  # The files after each commit.

    @property
    def sha(self):
        return f"{self.commits:040x}"

    def at(self, revision):
        return self if revision in (None, "main") else self.pull_requests[int(revision.rpartition("/")[2]) - 1]

    def commit(self, files, title):
        self.files = files
        self.commits += 1
        self.titles[self.commits] = title
        self.history.append(files)


class Hub(ThreadingHTTPServer):
    """Repos in memory. `env` points a new process at them."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN": TOKEN,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",  # Xet is a compiled client with a protocol and addresses of its own.
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }
        self.reset()

    def reset(self):
        self.repos = {}
        self.objects = {}  # Large files, by SHA-256.
        self.requests = []
        self.received = []  # The SHA-256 of each large file that was sent.
        self.account = {"name": "me", "isPro": False}
        self.stored_elsewhere = []  # The visibility and bytes of the account's other repos.
        self.after = {}  # By route: replies to send in turn in place of its own, after it has done its work.
        self.before = {}  # By route: a function that runs first, and may return a reply to send in its place.


class Handler(BaseHTTPRequestHandler):
    """One method for each route. It returns the status, the body and any headers."""

    ROUTES = {
        "POST /api/validate-yaml": "validate",
        "POST /api/repos/create": "create",
        "GET /api/models": "search",
        rf"GET /api/models/{REPO}(?:/revision/{REVISION})?": "info",
        rf"(?:GET|HEAD) (?:/datasets)?/{REPO}/resolve/(\w+)/(.+)": "download",
        rf"POST /api/models/{REPO}/preupload/{REVISION}": "preupload",
        rf"POST /{REPO}\.git/info/lfs/objects/batch": "batch",
        r"PUT /storage/(\w+)": "store",
        rf"POST /api/models/{REPO}/commit/{REVISION}": "commit",
        rf"GET /api/models/{REPO}/commits/{REVISION}": "log",
        rf"GET /api/models/{REPO}/discussions/(\d+)": "discussion",
        rf"POST /api/models/{REPO}/discussions/(\d+)/merge": "merge",
        rf"POST /api/models/{REPO}/discussions/(\d+)/status": "close",
        rf"GET /api/models/{REPO}/discussions": "open_discussions",
        "GET /api/whoami-v2": "whoami",
        "GET /api/settings/repositories": "storage",
    }

    def handle(self):
        with suppress(ConnectionError):  # The client was interrupted.
            super().handle()

    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = f"{self.command} {unquote(urlsplit(self.path).path)}"
        self.server.requests.append(request)
        status, body, *headers = self.route(request)
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in [("Content-Length", len(data)), *headers]:
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def route(self, request):
        for pattern, name in self.ROUTES.items():
            if match := re.fullmatch(pattern, request):
                if name not in ("validate", "store") and self.headers.get("Authorization") != f"Bearer {TOKEN}":
                    return 401, {}, ("X-Error-Message", "Invalid credentials in Authorization header")
                if REPO in pattern and match[1] not in self.server.repos:
                    return 404, {}, ("X-Error-Code", "RepoNotFound")
                interfere = self.server.before.get(name, lambda *_: None)
                reply = interfere(*match.groups()) or getattr(self, name)(*match.groups())
                return next(self.server.after.get(name, iter(())), None) or reply
        return 404, {}

    def validate(self):
        return 200, {}

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        if name in self.server.repos:
            return 409, {"error": "You already created this model repo"}
        self.server.repos[name] = Repo({".gitattributes": b""}, asked.get("visibility") == "private")
        return 200, {"url": f"{self.server.url}/{name}"}

    def search(self):
        query = dict(parse_qsl(urlsplit(self.path).query))
        names = [name for name in self.server.repos if name.startswith(f"{query['author']}/")]
        names = [name for name in names if query.get("search", "").lower() in name.lower()]
        return 200, [{"id": name, "private": self.server.repos[name].private} for name in names]

    def info(self, name, revision):
        repo = self.server.repos[name].at(revision)
        files = [{"rfilename": path} for path in repo.files]
        return 200, {"id": name, "sha": repo.sha, "private": repo.private, "siblings": files}

    def download(self, name, revision, path):
        data = self.server.repos[name].files[path]
        return 200, data, ("ETag", f'"{oid(path, data)}"'), ("X-Repo-Commit", self.server.repos[name].sha)

    def preupload(self, name, revision):
        held = self.server.repos[name].at(revision).files
        files = []
        for file in json.loads(self.body)["files"]:
            path = file["path"]
            mode = "lfs" if is_large(path) else "regular"
            held_oid = oid(path, held[path]) if path in held else None
            files.append({"path": path, "uploadMode": mode, "shouldIgnore": False, "oid": held_oid})
        return 200, {"files": files}

    def batch(self, name):
        objects = json.loads(self.body)["objects"]
        for item in objects:
            if item["oid"] not in self.server.objects:
                signed_url = f"{self.server.url}/storage/{item['oid']}?Expires=1&Signature={SIGNATURE}"
                item["actions"] = {"upload": {"href": signed_url}}
        return 200, {"objects": objects}

    def store(self, digest):
        self.server.received.append(digest)
        self.server.objects[hashlib.sha256(self.body).hexdigest()] = self.body
        return 200, {}

    def commit(self, name, revision):
        main = self.server.repos[name]
        repo = main.at(revision)
        files = dict(repo.files)
        lines = list(map(json.loads, self.body.splitlines()))
        if len(lines) - 1 > MOST_FILES_IN_A_COMMIT:
            return 504, {"error": "The commit took over 60 s"}
        for line in lines:
            kind = line["key"]
            value = line["value"]
            if kind == "header":
                if value.get("parentCommit", repo.sha) != repo.sha:
                    return 412, {"error": "A commit has happened since"}
            elif kind == "deletedFile":
                del files[value["path"]]
            elif kind == "lfsFile":
                files[value["path"]] = self.server.objects[value["oid"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"])
        if "create_pr=1" in self.path:
            repo = Repo(commits=main.commits + 1000)
            main.pull_requests.append(repo)
        repo.commit(files, lines[0]["value"]["summary"])
        url = f"{self.server.url}/{name}"
        pull_request = f"{url}/discussions/{len(main.pull_requests)}"
        return 200, {"commitUrl": f"{url}/commit/{repo.sha}", "commitOid": repo.sha, "pullRequestUrl": pull_request}

    def log(self, name, revision):
        repo = self.server.repos[name].at(revision)
        commits = []
        for number in (repo.commits, repo.commits - 1):
            title = repo.titles.get(number, "")
            commits.append({"id": f"{number:040x}", "title": title, "message": "", "authors": [], "date": DATE})
        return 200, commits

    def discussion(self, name, number):
        title = next(iter(self.server.repos[name].at(number).titles.values()))
        about = {"title": title, "num": int(number), "createdAt": DATE, "repo": {"name": name, "type": "model"}}
        changes = {"isPullRequest": True, "changes": {"base": "main"}, "filesWithConflicts": [], "events": []}
        return 200, about | changes | {"status": self.server.repos[name].at(number).status}

    def open_discussions(self, name):
        numbers = range(1, len(self.server.repos[name].pull_requests) + 1)
        found = [self.discussion(name, str(number))[1] for number in numbers]
        found = [each for each in found if each["status"] == "open"]
        return 200, {"count": len(found), "start": 0, "discussions": found}

    def merge(self, name, number):
        main = self.server.repos[name]
        if main.at(number).status != "open":
            return 400, {"error": "This pull request is not open"}
        main.at(number).status = "merged"
        main.commit(main.at(number).files, "Merge")
        return 200, {}

    def close(self, name, number):
        self.server.repos[name].at(number).status = "closed"
        event = {"id": "1", "type": "status-change", "createdAt": DATE, "data": {"status": "closed"}}
        return 200, {"newStatus": event}

    def whoami(self):
        return 200, self.server.account

    def storage(self):
        about = {"id": "me/other", "type": "model", "updatedAt": DATE}
        return 200, [about | {"visibility": kind, "storage": size} for kind, size in self.server.stored_elsewhere]

    def log_message(self, *_):
        pass
