"""A loopback HTTP server that counts, misbehaves on request, and can play the Hugging Face hub."""

import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


class Server(ThreadingHTTPServer):
    """Serves a folder. Each of `faults` replaces one answer; None lets one pass."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.faults, self.connections = [], [], set()
        self.faults_by_name = {}  # each answers every request for a file of that name
        self.sent = 0
        self.ranges = True
        self.status_if_absent = 404  # an object store gives 403
        self.cdn = None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """A client may hang up."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        server.requests.append((self.path, self.headers.get("Authorization")))
        server.connections.add(self.client_address)
        fault = server.faults.pop(0) if server.faults else None
        fault = server.faults_by_name.get(path.rpartition("/")[2], fault)
        if callable(fault):
            fault()
        if fault == "stall":
            time.sleep(0.5)
        if isinstance(fault, tuple):
            self.answer(fault[0], b"", fault[1])
        elif path.startswith("/api/models/"):
            self.answer_as_hub(path)
        elif found := re.fullmatch(rf"/org/name/resolve/{COMMIT}(/.*)", path):
            self.answer(302, b"", {"Location": f"{server.cdn.url}{found[1]}?Signature=SECRET"})
        else:
            self.answer_with_file(server.root / path[1:], dropped=fault == "drop")

    def answer_with_file(self, path, dropped):
        if not path.is_file():
            return self.answer(self.server.status_if_absent, b"no such file")
        size, headers = path.stat().st_size, {"ETag": f'"{path.stat().st_mtime_ns}"'}
        if not self.server.ranges:
            return self.answer(200, path.read_bytes(), headers)
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        if first >= size:
            return self.answer(416, b"", {"Content-Range": f"bytes */{size}"})
        with path.open("rb") as file:
            file.seek(first)
            data = file.read(last + 1 - first)
        headers["Content-Range"] = f"bytes {first}-{first + len(data) - 1}/{size}"
        return self.answer(206, data, headers, dropped)

    def answer_as_hub(self, path):
        code = {"gated": "GatedRepo", "name": None, "masked": None, "private": ""}.get(
            path.split("/")[4], "RepoNotFound"
        )
        if code is not None:
            return self.answer(
                404 if code == "RepoNotFound" else 401, b"{}", {"X-Error-Code": code}
            )
        if "/tree/" not in path:
            return self.answer(200, json.dumps({"id": "org/name", "sha": COMMIT}).encode())
        entries = []
        for file in filter(lambda file: file.is_file(), self.server.root.rglob("*")):
            data = file.read_bytes()
            entry = {
                "type": "file",
                "path": file.relative_to(self.server.root).as_posix(),
                "size": len(data),
            }
            entry["oid"] = hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()
            if file.suffix != ".json":
                entry["lfs"] = {
                    "oid": "*" * 64 if "/masked/" in path else hashlib.sha256(data).hexdigest(),
                    "size": len(data),
                    "pointerSize": 1,
                }
            entries.append(entry)
        if "cursor" in self.path:
            return self.answer(200, json.dumps(entries[1:]).encode())
        following = {"Link": f'<{self.server.url}{self.path}&cursor=1>; rel="next"'}
        return self.answer(200, json.dumps(entries[:1]).encode(), following)

    def answer(self, status, body, headers=(), dropped=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.server.sent += len(body)
        self.close_connection = dropped
        self.wfile.write(body[: len(body) // 2] if dropped else body)
