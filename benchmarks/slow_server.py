"""Serves a folder as a distant server would: `python benchmarks/slow_server.py FOLDER MB_PER_S`.

It prints its URL. Each request waits 50 ms, and all connections share the one bandwidth.
"""

import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

LATENCY_SECONDS = 0.05
PACKET_BYTES = 256 << 10
BURST_SECONDS = 0.005  # for which a sender that woke late may catch up


class Link:
    """Lets senders take turns, at so many bytes a second in all."""

    def __init__(self, bytes_per_second):
        self.bytes_per_second = bytes_per_second
        self.lock = threading.Lock()
        self.free_at = 0

    def wait_to_send(self, count):
        with self.lock:
            start = max(self.free_at, time.monotonic() - BURST_SECONDS)
            sent_at = self.free_at = start + count / self.bytes_per_second
        time.sleep(max(0, sent_at - time.monotonic()))


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, folder, link):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.link = folder, link


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        time.sleep(LATENCY_SECONDS)
        path = self.server.folder / Path(self.path).name
        if not path.is_file():
            self.send_error(404)
            return
        size = path.stat().st_size
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        end = min(last + 1, size)
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {first}-{end - 1}/{size}")
        self.send_header("Content-Length", end - first)
        self.end_headers()
        with path.open("rb") as file:
            for offset in range(first, end, PACKET_BYTES):
                count = min(PACKET_BYTES, end - offset)
                self.server.link.wait_to_send(count)
                self.connection.sendfile(file, offset, count)


if __name__ == "__main__":
    server = Server(Path(sys.argv[1]), Link(float(sys.argv[2]) * 1e6))
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
