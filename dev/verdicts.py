"""Stand-ins for what `preflight` depends on, in states that the real ones do not enter on request."""

import json
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from dev.pod_parts import unshared

_SILENT_DNS = """
import fcntl, os, socket, struct, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
name_server = socket.socket(type=socket.SOCK_DGRAM)
fcntl.ioctl(name_server, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
name_server.bind(("127.0.0.1", 53))
name_server.set_inheritable(True)
os.execvp("sh", ["sh", "-c", 'mount --bind "$0" /etc/resolv.conf && exec "$@"', *sys.argv[1:]])
"""


def verdict(name: str, message: str = "", **changes: object) -> bytes:
    fields = {"version": 1, "node": "gpu-1", "ageSeconds": 4.0, "intervalSeconds": 30}
    return json.dumps({**fields, "verdict": name, "message": message, **changes}).encode()


@contextmanager
def answering(*answers: bytes) -> Iterator[str]:
    """The URL of a server that gives these answers to `/verdict` in turn, and then the last for ever."""
    remaining = list(answers)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200 if self.path.partition("?")[0] == "/verdict" else 404)
            self.end_headers()
            self.wfile.write(remaining.pop(0) if len(remaining) > 1 else remaining[0])

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def with_silent_dns(command: Sequence[str | Path], folder: Path) -> list[str]:
    """The command in a network of its own, whose only name server never answers."""
    resolv_conf = folder / "resolv.conf"
    resolv_conf.write_text("nameserver 127.0.0.1\noptions timeout:30 attempts:5\n")
    return unshared([sys.executable, "-S", "-c", _SILENT_DNS, resolv_conf, *command], "--net")
