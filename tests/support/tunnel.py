"""An HTTP proxy on loopback that asks for a password, and leads only to one loopback port."""

import select
import socket
import ssl
import threading
from base64 import b64encode
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Tunnel(ThreadingHTTPServer):
    def __init__(self, port, login, pair=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if pair:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(pair.cert, pair.key)
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.target, self.login = port, f"Basic {b64encode(login.encode()).decode()}"
        self.address = f"127.0.0.1:{self.server_port}"
        self.tunnels, self.authorizations = 0, []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        if self.headers["Proxy-Authorization"] != self.server.login:
            self.send_error(407)
            return
        self.server.tunnels += 1
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.target)) as upstream:
            self.send_response(200)
            self.end_headers()
            other = {self.connection: upstream, upstream: self.connection}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)

    def do_POST(self):
        """Refuses, and waits for the client to close, so that its unread body resets nothing."""
        self.server.authorizations.append(self.headers["Authorization"])
        self.send_error(405)
        self.connection.shutdown(socket.SHUT_WR)
        self.rfile.read()

    def log_message(self, *_):
        pass
