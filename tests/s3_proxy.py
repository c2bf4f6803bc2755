"""An HTTP server in front of the S3 server, which records requests and injects faults."""

import contextlib
import http.client
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    """With names in lower case."""


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: tuple = ()


def error(status, code, message="injected"):
    return Reply(status, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode())


class Proxy(contextlib.AbstractContextManager):
    """`rule(request, forward)` gives each reply. It may change the request before `forward()`."""

    def __init__(self, upstream=None):
        self.requests = []
        self.rule = lambda request, forward: forward()
        self.upstream = upstream and urlsplit(upstream).netloc
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.socket.listen(128)
        self._server.proxy = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        headers = {name.lower(): value for name, value in self.headers.items()}
        query = {name: texts[0] for name, texts in parse_qs(url.query, True).items()}
        request = Request(self.command, url.path, query, headers)
        self.server.proxy.requests.append(request)
        self._send(self.server.proxy.rule(request, lambda: self._forward(request, url, body)))

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = serve

    def _forward(self, request, url, body):
        headers = {name: text for name, text in request.headers.items() if name != "expect"}
        target = url._replace(scheme="", netloc="").geturl()
        with contextlib.closing(http.client.HTTPConnection(self.server.proxy.upstream)) as server:
            server.request(request.method, target, body, headers)
            reply = server.getresponse()
            kept = [pair for pair in reply.getheaders() if pair[0] != "Transfer-Encoding"]
            return Reply(reply.status, reply.read(), tuple(kept))

    def _send(self, reply):
        headers = {"Content-Length": str(len(reply.body))} | dict(reply.headers)
        self.send_response_only(reply.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)
            self.close_connection = len(reply.body) < int(headers["Content-Length"])

    def log_message(self, *_):
        pass
