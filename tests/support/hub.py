"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0" * 20
HANG_UP = (None, {})
"""A fault: the connection closes with no answer."""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _answer(self, status, body, breaks_after=None, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": self.server.commit, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # a client may refuse a file by its first bytes
                self.wfile.write(body[:breaks_after])

    def do_GET(self):
        self.server.requests.append((self.command, self.path, dict(self.headers)))
        if fault := self.server.fault(self.command, self.path):
            status, headers = fault
            return self._answer(status, b"{}", **headers) if status else None
        match = re.match(r"(/api/models)?/([^/]+/[^/?]+)(?:/resolve/[^/]+/([^?]+))?", self.path)
        if not match or (files := self.server.repositories.get(match[2])) is None:
            return self._answer(404, b"{}", X_Error_Code="RepoNotFound")
        if match[1]:
            listing = {"id": match[2], "sha": self.server.commit, "siblings": [{"rfilename": name} for name in files]}
            return self._answer(200, json.dumps(listing).encode())
        data, first = files[match[3]], int(re.sub(r"\D", "", self.headers.get("Range", "0")))
        return self._answer(
            206 if first else 200, data[first:], self.server.breaks_after, ETag=f'"{hashlib.sha256(data).hexdigest()}"'
        )

    do_HEAD = do_GET


@contextmanager
def hub(repositories, monkeypatch, home):
    """`breaks_after` cuts every file short. `fault(method, path)` may give a status and headers to answer with."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repositories, server.requests, server.breaks_after = repositories, [], None
        server.commit = COMMIT
        server.fault = lambda method, path: None
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(home))
        monkeypatch.delenv("HF_HUB_CACHE", raising=False)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server
        finally:
            server.shutdown()
