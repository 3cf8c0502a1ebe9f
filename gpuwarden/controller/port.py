"""The controller's port, for Prometheus and the kubelet's probes."""

import socket
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest


def listen(
    host: str, port: int, registry: CollectorRegistry, is_alive: Callable[[], bool]
) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            match self.path.partition("?")[0]:
                case "/metrics":
                    self._answer(HTTPStatus.OK, generate_latest(registry), CONTENT_TYPE_LATEST)
                case "/healthz" if is_alive():
                    self._answer(HTTPStatus.OK, b"ok\n")
                case "/healthz":
                    self._answer(HTTPStatus.SERVICE_UNAVAILABLE, b"the loop has stopped\n")
                case _:
                    self._answer(HTTPStatus.NOT_FOUND, b"no such path; there are /metrics and /healthz\n")

        def _answer(self, status: HTTPStatus, body: bytes, kind: str = "text/plain; charset=utf-8") -> None:
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def handle_error(self, *_: object) -> None:
            """A client that hangs up is no news."""

    return Server((host, port), Handler)
