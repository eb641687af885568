"""A loopback stand-in for the three hub routes that we use."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMMIT = "c0ffee" + "0" * 34


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.requests = []  # (path, Range header)
        self.answer = None  # (status, headers, body) to give to everything instead
        self.tamper = lambda name, data: data
        self.cut_after = None  # drop the connection after this many bytes of a file

    def publish(self, repo, folder, prefix=""):
        files = {prefix + p.name: p.read_bytes() for p in folder.iterdir() if p.is_file()}
        self.repos.setdefault(repo, {}).update(files)

    def fetched(self):
        return [
            path.rpartition(f"{COMMIT}/")[2] for path, _ in self.requests if "/resolve/" in path
        ]

    def handle_error(self, request, client_address):
        """A client that cancels hangs up, which is no fault."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, status, headers, body, cut=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[:cut])

    def do_GET(self):
        hub, path = self.server, unquote(self.path.partition("?")[0])
        hub.requests.append((path, self.headers["Range"]))
        repo, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(.*)", path).groups()
        files = hub.repos.get(repo)
        if hub.answer:
            self._send(*hub.answer)
        elif files is None:
            self._send(404, {"X-Error-Code": "RepoNotFound"}, b"{}")
        elif rest.startswith("/resolve/"):
            name = rest.split("/", 3)[3]
            start = int(re.search(r"\d+", self.headers["Range"] or "0")[0])
            self._send(
                206 if start else 200, {}, hub.tamper(name, files[name])[start:], hub.cut_after
            )
        else:
            listing = [_entry(name, data) for name, data in files.items()]
            body = listing if rest.startswith("/tree/") else {"id": repo, "sha": COMMIT}
            self._send(200, {"Content-Type": "application/json"}, json.dumps(body).encode())


def _entry(name, data):
    entry = {"type": "file", "path": name, "size": len(data), "oid": "0" * 40}
    lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 134}
    return entry if name.endswith(".json") else entry | {"lfs": lfs}
