"""s3:// and hf:// addresses, through the real clients and a stand-in server on loopback."""

import gzip
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

FILE = gzip.compress(b"text;label\nfine;007\n")
ENTRY = {"type": "file", "path": "rows.csv.gz", "size": len(FILE), "oid": "0" * 40}
READ = "import sys; from probestore.data import read_rows; print(read_rows(sys.argv[1]).to_pylist())"


class Server(BaseHTTPRequestHandler):
    def respond(self):
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not self.path.startswith("/api/"):
            body = FILE
        elif "/paths-info/" in self.path and b"rows.csv.gz" not in request_body:
            body = b"[]"
        else:
            body = json.dumps([ENTRY] if "/tree/" in self.path or "/paths-info/" in self.path else {"id": "me/set"})
            body = body.encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = respond


@pytest.mark.parametrize(
    "address",
    [
        "s3://bucket/rows.csv.gz",
        "hf://datasets/me/set/rows.csv.gz",
        "hf://datasets/me/set/**/*.gz",
        "hf://datasets/me/set",
    ],
)
def test_remote_address(address, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(tmp_path),
            "HF_ENDPOINT": endpoint,
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        result = subprocess.run([sys.executable, "-c", READ, address], env=environment, capture_output=True, text=True)
        server.shutdown()
    assert result.stdout.strip() == "[{'text': 'fine', 'label': '007'}]", result.stderr
