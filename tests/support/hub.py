"""A stand-in for the Hugging Face hub on loopback, with the routes that its client uses."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub:
    def __init__(self):
        self.commits = {}
        self.revisions = {}
        self.token = None
        """If set, every repository is gated behind it."""
        self.fail_after = None
        """If set, a download drops after this many bytes, and the attempts after it get a 500."""
        self.honours_ranges = True
        self.corrupts = False
        self.sent = {}
        """Bytes by file name."""
        self.requests = 0
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, repository, folder, revision="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = {file.name: file.read_bytes() for file in folder.iterdir()}
        self.revisions.setdefault(repository, {}).update({revision: commit, commit: commit})
        return commit

    def weight_bytes_sent(self):
        return sum(count for name, count in self.sent.items() if name.endswith(".safetensors"))

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        hub.requests += 1
        info = re.fullmatch("/api/models/(.+)/revision/(.+)", path)
        match = info or re.fullmatch("/(.+)/resolve/([^/]+)/(.+)", path)
        if not match or match[1] not in hub.revisions:
            return self._reply(401, {"X-Error-Code": "RepoNotFound"})
        if not (commit := hub.revisions[match[1]].get(match[2])):
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if info:
            listing = {"id": match[1], "sha": commit, "siblings": [{"rfilename": n} for n in files]}
            return self._reply(200, {}, json.dumps(listing).encode())
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._reply(403, {"X-Error-Code": "GatedRepo"})
        if match[3] not in files:
            return self._reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self._send_file(hub, match[3], files[match[3]], commit)

    def _send_file(self, hub, name, content, commit):
        weights = name.endswith(".safetensors")
        digest = (hashlib.sha256 if weights else hashlib.sha1)(content).hexdigest()
        status, headers = 200, {"ETag": f'"{digest}"', "X-Repo-Commit": commit}
        if weights and hub.corrupts:
            content = content[:-4] + b"oops"
        if hub.honours_ranges and (
            asked := re.match(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        ):
            start, stop = int(asked[1]), min(int(asked[2] or len(content)) + 1, len(content))
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
            status, content = 206, content[start:stop]
        headers["Content-Length"] = len(content)
        if self.command == "GET":
            if weights and hub.fail_after is not None:
                if hub.fail_after == 0:
                    return self._reply(500, {})
                content, hub.fail_after = content[: hub.fail_after], 0
            hub.sent[name] = hub.sent.get(name, 0) + len(content)
        return self._reply(status, headers, content)

    def _reply(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            # A client that wanted only the start of a file hangs up.
            with contextlib.suppress(ConnectionError):
                self.wfile.write(content)
