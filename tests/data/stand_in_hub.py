"""The three routes of the hub that reading a data set or a model needs, served on the loopback interface."""

import hashlib
import json
import re
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # repository -> commit -> path -> bytes; the last commit is main
        self.requests = []
        self.failure = None  # a status to answer everything with
        self.ranges = []  # the lengths of those served
        self.mishap = lambda: None  # for a range: a status to answer with, or "drop"
        self.storage = None  # a StandInStorage, to which requests for safetensors files are then redirected
        self.tokens = set()  # the Authorization headers that came

    def publish(self, repo, commit, files):
        files = {name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
        self.commits.setdefault(repo, {})[commit] = {".gitattributes": b"*", "README.md": b"A card", **files}

    def downloads(self):
        names = (path.split("/", 6)[6] for verb, path in self.requests if verb == "GET" and "/resolve/" in path)
        return sorted(name for name in names if name != ".gitattributes")


class StandInStorage(ThreadingHTTPServer):
    """The host that holds a hub's large files, and serves them by signed links."""

    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), _StorageHandler)
        self.hub, self.tokens = hub, set()
        self.links = {}  # those that have not expired: path -> bytes

    def link_to(self, data):
        path = f"/file?Signature={uuid.uuid4().hex}"
        self.links[path] = data
        return f"http://localhost:{self.server_port}{path}"  # the hub's client tells hosts apart by name


class _Handler(BaseHTTPRequestHandler):
    @property
    def hub(self):
        return self.server

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append((self.command, path))
        self.server.tokens.add(self.headers.get("Authorization"))
        match = re.fullmatch(
            r"(?:/api)?(?:/datasets|/models)?/([^/]+/[^/]+)/(?:revision|resolve|tree)/([^/]+)/?(.*)", path
        )
        if self.server.failure:
            return self.answer(self.server.failure)
        if not match or match[1] not in self.server.commits:
            return self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        repo, revision, name = match.groups()
        commits = self.server.commits[repo]
        commit = list(commits)[-1] if revision == "main" else revision
        if commit not in commits:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        if "/tree/" in path:
            files = commits[commit].items()
            tree = [{"type": "file", "path": k, "size": len(v), "oid": hashlib.sha1(v).hexdigest()} for k, v in files]
            return self.answer(200, json.dumps(tree).encode())
        if not name:
            siblings = [{"rfilename": file, "size": len(data)} for file, data in commits[commit].items()]
            return self.answer(200, json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode())
        if (data := commits[commit].get(name)) is None:
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        etag = f'"{hashlib.sha1(data).hexdigest()}"'
        if self.server.storage and name.endswith(".safetensors"):
            linked = {"Location": self.server.storage.link_to(data), "X-Linked-Etag": etag, "X-Linked-Size": len(data)}
            return self.answer(302, headers={"X-Repo-Commit": commit, **linked})
        return self.answer_file(data, {"X-Repo-Commit": commit, "ETag": etag})

    do_HEAD = do_GET

    def answer_file(self, data, headers=None):
        if self.command == "GET" and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return self.answer_range(data, int(span[1]), int(span[2]))
        return self.answer(200, data, headers)

    def answer_range(self, data, first, last):
        if (mishap := self.hub.mishap()) and mishap != "drop":
            return self.answer(mishap)
        part = data[first : last + 1]
        self.hub.ranges.append(len(part))
        headers = {"Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(data)}", "Content-Length": len(part)}
        return self.answer(206, part[: len(part) // 2] if mishap else part, headers)

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class _StorageHandler(_Handler):
    @property
    def hub(self):
        return self.server.hub

    def do_GET(self):
        self.server.tokens.add(self.headers.get("Authorization"))
        data = self.server.links.get(self.path)
        return self.answer(403) if data is None else self.answer_file(data)

    do_HEAD = do_GET
