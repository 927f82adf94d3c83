"""An S3 server on loopback, with one bucket held in memory and injectable failures."""

import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

PAGE_SIZE = 3
TRUNCATED_BODY = (200, "")


class S3RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # for Expect: 100-continue
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def send_body(self, status, body=b"", missing_byte_count=0):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body) + missing_byte_count))
        self.send_header("Connection", "close")
        self.send_header("ETag", '"etag"')
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_s3_error(self, status, code):
        self.send_body(status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode())

    def handle_request(self):
        url, objects = urlsplit(self.path), self.server.objects
        key, query = unquote(url.path).removeprefix("/acts").removeprefix("/"), dict(parse_qsl(url.query, True))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(("LIST" if "list-type" in query else self.command, key))
        if failures := self.server.failures.get((self.command, key)):
            failure = failures.pop(0)
            return self.send_body(200, b"x", 5) if failure == TRUNCATED_BODY else self.send_s3_error(*failure)
        if "list-type" in query:
            return self.send_listing(query)
        if "uploads" in query or "uploadId" in query:
            return self.handle_multipart(key, query, body)
        if self.command == "PUT":
            if self.headers.get("If-None-Match") and key in objects:
                return self.send_s3_error(412, "PreconditionFailed")
            objects[key] = body
            return self.send_body(200)
        if self.command == "DELETE":
            objects.pop(key, None)
            return self.send_body(204)
        if key not in objects:
            return self.send_s3_error(404, "NoSuchKey")
        if "Range" not in self.headers:
            return self.send_body(200, objects[key])
        first_byte, last_byte = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        data = objects[key][first_byte : last_byte + 1]
        return self.send_body(206, data) if data else self.send_s3_error(416, "InvalidRange")

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request

    def handle_multipart(self, key, query, body):
        if "uploads" in query:
            self.server.uploads[key] = {}
        elif self.command == "PUT":
            self.server.uploads[key][int(query["partNumber"])] = body
        elif self.command == "POST":
            self.server.objects[key] = b"".join(data for _, data in sorted(self.server.uploads.pop(key).items()))
        self.send_body(200, b"<Result><UploadId>1</UploadId></Result>")

    def send_listing(self, query):
        prefix, entries = query.get("prefix", ""), set()
        for key in list(self.server.objects):
            if key.startswith(prefix):
                name, slash, _ = key.removeprefix(prefix).partition("/")
                entries.add(prefix + name + slash if "delimiter" in query else key)
        remaining = sorted(entry for entry in entries if entry > query.get("continuation-token", ""))
        page = [escape(entry) for entry in remaining[:PAGE_SIZE]]
        sizes = {escape(key): len(data) for key, data in list(self.server.objects.items())}
        elements = [
            f"<CommonPrefixes><Prefix>{entry}</Prefix></CommonPrefixes>"
            if entry.endswith("/")
            else f"<Contents><Key>{entry}</Key><Size>{sizes[entry]}</Size></Contents>"
            for entry in page
        ]
        if len(remaining) > PAGE_SIZE:
            elements.append(f"<IsTruncated>true</IsTruncated><NextContinuationToken>{page[-1]}</NextContinuationToken>")
        self.send_body(200, f"<ListBucketResult>{''.join(elements)}</ListBucketResult>".encode())


@contextmanager
def serve_bucket(monkeypatch):
    """Yield the server. `failures[method, key]` lists the (status, code) replies that precede the real one."""
    with ThreadingHTTPServer(("127.0.0.1", 0), S3RequestHandler) as server:
        server.objects, server.uploads, server.failures, server.requests = {}, {}, {}, []
        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
