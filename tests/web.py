"""A web server for a folder, and a mock of the Hugging Face Hub. Both count what they send."""

import gzip
import hashlib
import json
import os
import re
import shutil
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import quote, unquote

from safetensors.numpy import save_file

PAGE = b"<!DOCTYPE html><html><body>" + b"Please sign in. " * 20


class Request(NamedTuple):
    method: str
    path: str  # as it was sent
    query: str
    headers: dict


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # a client may hang up on a reply that it does not want
            super().handle()

    def do_GET(self):
        site, (path, _, query) = self.server.site, self.path.partition("?")
        headers = {name.lower(): value for name, value in self.headers.items()}
        site.requests.append(request := Request(self.command, path, query, headers))
        status, headers, body = site.interfere(request) or site.answer(request)
        self.send_response(status)
        for name, value in (headers := {"Content-Length": len(body), **headers}).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.close_connection = headers["Content-Length"] != len(body)
            for start in range(0, len(body), 1 << 16):
                site.pieces.append(len(piece := body[start : start + (1 << 16)]))
                self.wfile.write(piece)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class Site:
    """Set `interfere` to answer some requests otherwise, with a status, headers and a body."""

    def __init__(self, root):
        self.root, self.requests, self.pieces = root, [], []
        self.interfere, self.sends_etags = lambda request: None, True
        root.mkdir(exist_ok=True)
        self._page = root / "page.html"
        self._page.write_bytes(PAGE)
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.site, self.url = self, f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()

    @property
    def sent(self):
        return sum(self.pieces)

    def forget(self):
        self.requests.clear()
        self.pieces.clear()

    def answer(self, request):
        return self.file(self.root / unquote(request.path).lstrip("/"), request)

    def file(self, path, request):
        if not path.is_file():
            return 404, {}, b""
        size = path.stat().st_size
        headers = {"ETag": f'"{path.stat().st_mtime_ns}"'} if self.sends_etags else {}
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("range", ""))):
            return 200, headers, path.read_bytes()
        start, stop = int(asked[1]), min(int(asked[2]) + 1, size)
        if start >= size:
            return 416, {"Content-Range": f"bytes */{size}"}, b""
        with path.open("rb") as file:
            file.seek(start)
            body = file.read(stop - start)
        return 206, {**headers, "Content-Range": f"bytes {start}-{stop - 1}/{size}"}, body

    # Ways to misbehave, each fit for `interfere`.

    def ignoring_ranges(self, request):
        return self.answer(request._replace(headers={}))

    def compressing(self, request):
        status, headers, body = self.answer(request)
        return status, {**headers, "Content-Encoding": "gzip"}, gzip.compress(body)

    def compressing_whole(self, request):
        return self.compressing(request._replace(headers={}))

    def streaming(self, request):
        status, headers, body = self.ignoring_ranges(request)
        return status, {**headers, "Content-Length": None}, body

    def truncating(self, request):
        status, headers, body = self.answer(request)
        return status, headers, body[:-1]

    def hanging_up(self, request):
        status, headers, body = self.answer(request)
        return status, {**headers, "Content-Length": len(body)}, body[:-1]

    def sending_another_range(self, request):
        return self.answer(request._replace(headers={"range": "bytes=1-32"}))

    def sending_a_page(self, request):
        return 200, {"Content-Type": "text/html; charset=utf-8"}, PAGE

    def sending_a_page_by_range(self, request):
        status, headers, body = self.file(self._page, request)
        return status, {**headers, "Content-Type": "text/html"}, body


class Hub(Site):
    """It holds the model 'org/model'. As on the hub, large files are at another host, `cdn`."""

    def __init__(self, root, cdn):
        super().__init__(root)
        self.cdn, self.revisions, self.signature = cdn, {}, "signed-1"
        self.token = None  # if set, the model is private
        self.is_gated = False  # then only its files need the token
        cdn.interfere = lambda request: None if request.query == self.signature else (403, {}, b"")

    def commit(self, folder, revision="main"):
        sha = hashlib.sha1(f"{self.root} {len(self.revisions)}".encode()).hexdigest()
        shutil.copytree(folder, self.cdn.root / sha)
        self.revisions |= {revision: sha, sha: sha}
        return sha

    def answer(self, request):
        route = re.fullmatch(
            r"(?:/api/models)?/org/model(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", request.path
        )
        is_known = (
            self.token is None or request.headers.get("authorization") == f"Bearer {self.token}"
        )
        if not route or not (is_known or self.is_gated):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if not is_known and route[1] == "resolve":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if (sha := self.revisions.get(unquote(route[2] or "main"))) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if route[1] in (None, "revision"):
            info = {"id": "org/model", "sha": sha, "lastModified": "2025-03-04T05:06:07.000Z"}
            return 200, {}, json.dumps(info).encode()
        root, name = self.cdn.root / sha, unquote(route[3])
        if route[1] == "tree" and (root / name).is_dir():
            paths = (root / name).glob("**/*" if "recursive=true" in request.query.lower() else "*")
            return 200, {}, json.dumps([_entry(root, path) for path in paths]).encode()
        if route[1] == "tree" or not (root / name).is_file():
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        if (size := (root / name).stat().st_size) < 1000:
            return self.file(root / name, request)
        location = f"{self.cdn.url}/{sha}/{quote(name)}?{self.signature}"
        return 302, {"Location": location, "X-Linked-Size": size, "X-Repo-Commit": sha}, b""


def _entry(root, path):
    kind = "file" if path.is_file() else "directory"
    return {
        "type": kind,
        "path": str(path.relative_to(root)),
        "size": path.stat().st_size,
        "oid": "",
    }


def hub_settings(endpoint):
    """The hub client's constants, as HF_ENDPOINT would set them, with no token file to find."""
    return {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_XET": False,
        "HF_TOKEN_PATH": "/nonexistent/token",
    }


def set_up_hub_client(settings, token):
    """Runs on a worker. It returns the arguments that undo it."""
    from huggingface_hub import constants

    before = {name: getattr(constants, name) for name in settings}, os.environ.get("HF_TOKEN", "")
    vars(constants).update(settings)
    os.environ["HF_TOKEN"] = token
    return before


def write_model(folder, tensors, shards=1):
    """A folder as transformers writes it."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text('{"model_type": "toy"}')
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    weight_map = {name: files[n % shards] for n, name in enumerate(tensors)}
    for file in files:
        save_file({k: v for k, v in tensors.items() if weight_map[k] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def everything_shown(error):
    """What a traceback or a debugger could print of an error, hidden causes included."""
    chain = [error]
    while cause := chain[-1].__cause__ or chain[-1].__context__:
        chain.append(cause)
    return " ".join(f"{each} {each!r}" for each in chain)
