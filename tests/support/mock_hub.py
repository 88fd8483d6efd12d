"""Servers on loopback: one for plain files, and a mock of the Hugging Face Hub."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

STALL_SECONDS = 20


@contextmanager
def run_server(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def serve_directory(directory):
    return run_server(partial(SimpleHTTPRequestHandler, directory=str(directory)))


@dataclass
class Repo:
    private: bool = False
    files: dict = field(default_factory=dict)
    commits: list = field(default_factory=list)
    branches: dict = field(default_factory=dict)  # the files of each branch but main, and of each pull request

    @property
    def sha(self):
        return hashlib.sha1(b"".join(name.encode() + content for name, content in self.files.items())).hexdigest()


class Hub:
    """Enough of the Hub's HTTP API for the real client to push and to load. It has neither LFS nor Xet."""

    def __init__(self):
        self.url = None
        self.is_responsive = threading.Event()  # while it is clear, requests stall
        self.reset()

    def reset(self):
        self.repos = {}
        self.received = []  # every request body, and every decoded file in one
        self.refuses_commits = False
        self.is_responsive.set()

    def handle_request(self, path, body, query=""):
        if not self.is_responsive.is_set():
            self.is_responsive.wait(STALL_SECONDS)
            return 400, {"error": "stalled"}
        self.received.append(body)
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request.get('organization') or 'me'}/{request['name']}"
            private = bool(request.get("private")) or request.get("visibility") == "private"
            status = 409 if name in self.repos else 200
            self.repos.setdefault(name, Repo(private))
            return status, {"url": f"{self.url}/{name}"}
        name, action, remainder = re.fullmatch(r"/(?:api/\w+/|datasets/)?([^/]*/?[^/]*)/?([^/]*)/?(.*)", path).groups()
        if (repo := self.repos.get(name)) is None:
            return 404, {}, {"X-Error-Code": "RepoNotFound"}
        if action == "preupload":
            upload_options = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [{"path": file["path"]} | upload_options for file in json.loads(body)["files"]]}
        revision, _, file_path = remainder.partition("/")
        files = repo.branches.get(revision, repo.files)
        if action == "branch":
            repo.branches.setdefault(revision, dict(repo.files))
            return 200, {}
        if action == "commit":
            if self.refuses_commits:
                return 403, {"error": "over the storage quota"}
            response = {"commitUrl": f"{self.url}/{name}/commit/{repo.sha}", "commitOid": repo.sha}
            if "create_pr=1" in query:
                files = repo.branches["refs/pr/1"] = dict(files)
                response["pullRequestUrl"] = f"{self.url}/{name}/discussions/1"
            repo.commits.append({})
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    repo.commits[-1][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            files |= repo.commits[-1]
            self.received += repo.commits[-1].values()
            return 200, response
        if action in ("", "revision"):
            return 200, {
                "id": name,
                "sha": repo.sha,
                "private": repo.private,
                "siblings": [{"rfilename": filename} for filename in repo.files],
            }
        if action == "tree" and not file_path:
            return 200, [
                {"type": "file", "path": filename, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for filename, content in files.items()
            ]
        if action == "resolve" and file_path in files:
            content = files[file_path]
            return 200, content, {"ETag": f'"{hashlib.sha1(content).hexdigest()}"', "X-Repo-Commit": repo.sha}
        return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": repo.sha}

    def create_handler(self):
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def send_mock_response(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                url = urlsplit(self.path)
                status, content, *headers = hub.handle_request(unquote(url.path), body, url.query)
                content = content if isinstance(content, bytes) else json.dumps(content).encode()
                self.send_response(status)
                for name, value in (dict(*headers) | {"Content-Length": str(len(content))}).items():
                    self.send_header(name, value)
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(content)

            do_GET = do_HEAD = do_POST = send_mock_response

            def handle(self):
                with suppress(ConnectionError):  # the client has timed out
                    super().handle()

            def log_message(self, *args):
                pass

        return Handler
