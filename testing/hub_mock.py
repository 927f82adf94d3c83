"""A model hub on loopback that serves one directory and counts downloads."""

import hashlib
import json
import threading
import time
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

COMMIT = "a" * 40


@contextmanager
def serve_model(directory, cache_directory):
    """Yield the environment of a client that has its own cache, and how often it has fetched each file."""
    files = {path.name: path.read_bytes() for path in Path(directory).iterdir()}
    download_counts = Counter()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = self.path.partition("?")[0]
            name = path.rpartition("/")[2]
            if "/resolve/" in path:
                body = files.get(name)
            elif "/tree/" in path:
                body = b"[]"
            else:
                body = json.dumps(
                    {"id": "local/tiny", "sha": COMMIT, "siblings": [{"rfilename": file_name} for file_name in files]}
                )
                body = body.encode()
            self.send_response(200 if body else 404)
            self.send_header("X-Repo-Commit", COMMIT)
            if body:
                self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
            else:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            return name, body or b""

        def do_GET(self):
            name, body = self.do_HEAD()
            download_counts[name] += 1
            if name.endswith(".safetensors"):
                time.sleep(2)  # so that a node's other worker asks meanwhile
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            address = f"http://127.0.0.1:{server.server_port}"
            yield {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(cache_directory), "HF_HUB_OFFLINE": "0"}, download_counts
        finally:
            server.shutdown()
