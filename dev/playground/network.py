"""How the API server reaches the webhook's Service and a kubelet's logs, where there is no pod network.

All such traffic takes our tunnel, so the chart's objects need no change, and nothing leaves loopback.
"""

import json
import random
import select
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import ThreadingUnixStreamServer
from urllib.parse import urlsplit

from dev.pki import KeyPair
from dev.playground.kubelet import Kubelet
from dev.processes import free_port


class Network:
    def __init__(self, folder: Path) -> None:
        self._socket, self._log_port = str(folder / "tunnel"), free_port()
        connection = {"proxyProtocol": "HTTPConnect", "transport": {"uds": {"udsName": self._socket}}}
        egress = {
            "apiVersion": "apiserver.k8s.io/v1beta1",
            "kind": "EgressSelectorConfiguration",
            "egressSelections": [{"name": "cluster", "connection": connection}],
        }
        (folder / "egress.json").write_text(json.dumps(egress))
        self.apiserver_flag = f"--egress-selector-config-file={folder / 'egress.json'}"
        self.kubelet_address = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self._log_port}},
        }

    @contextmanager
    def serving(self, pair: KeyPair, kubelet: Kubelet) -> Iterator[None]:
        log_port = self._log_port

        class Handler(BaseHTTPRequestHandler):
            def do_CONNECT(self) -> None:
                ports = [log_port] if self.path == f"127.0.0.1:{log_port}" else kubelet.webhook_ports()
                if not ports:
                    self.send_error(503)
                    return
                with (
                    suppress(OSError),
                    socket.create_connection(("127.0.0.1", random.choice(ports))) as target,
                ):
                    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                    _splice(self.connection, target)

            def do_GET(self) -> None:
                match urlsplit(self.path).path.split("/"):
                    case ["", "containerLogs", namespace, pod, _]:
                        log = kubelet.log_of(namespace, pod)
                        self.send_response(200)
                        self.end_headers()
                        self.wfile.write(log.read_bytes() if log.exists() else b"")
                    case _:
                        self.send_error(404)

            def log_message(self, *_: object) -> None:
                pass

        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(pair.cert, pair.key)
        with ExitStack() as stack:
            tunnel = stack.enter_context(ThreadingUnixStreamServer(self._socket, Handler))
            logs = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", log_port), Handler))
            logs.socket = tls.wrap_socket(logs.socket, server_side=True)
            for server in (tunnel, logs):
                server.daemon_threads = True
                threading.Thread(target=server.serve_forever, daemon=True).start()
                stack.callback(server.shutdown)
            yield


def _splice(one: socket.socket, other: socket.socket) -> None:
    while True:
        for source in select.select([one, other], [], [])[0]:
            if not (data := source.recv(2**16)):
                return
            (other if source is one else one).sendall(data)
