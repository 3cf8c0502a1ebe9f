"""The agent's port, which every GPU pod can reach: one small GET a connection, and a bound on all else.

h11 speaks HTTP. The bounds are ours, as whole servers either have none on silent clients or, once full,
turn the kubelet's liveness probe away too.
"""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import parse_qsl

import h11

_LONGEST_HEAD = 16 * 1024
_CHUNK = 4096
_MOST_CONNECTIONS = 256
_HEAD_SECONDS = 5.0
_CONNECTION_SECONDS = 10.0


@dataclass(frozen=True)
class HttpAnswer:
    status: int
    body: bytes
    content_type: str = "text/plain; charset=utf-8"


Routes = Mapping[str, Callable[[], HttpAnswer]]
# These take a route's place when the request has a query string.
Queries = Mapping[str, Callable[[Mapping[str, str]], Awaitable[HttpAnswer]]]


def listen(host: str, port: int) -> socket.socket:
    """With no host, every address of both families: the pod's may be of either."""
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, dualstack_ipv6=both)
    # Else each client could hand us 256 KiB in one read.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _LONGEST_HEAD)
    return listener


def serve(listener: socket.socket, routes: Routes, queries: Queries | None = None) -> None:
    clients: list[asyncio.StreamWriter] = []

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.transport.set_write_buffer_limits(0)  # So that `drain` waits for the last byte.
        clients.append(writer)
        for oldest in clients[:-_MOST_CONNECTIONS]:  # The likeliest to be stalling.
            oldest.transport.abort()
        with contextlib.suppress(OSError):  # The client has gone, or is out of time.
            async with asyncio.timeout(_CONNECTION_SECONDS):
                writer.write(await _response(reader, routes, queries or {}))
                await writer.drain()
                writer.write_eof()
                while await reader.read(_LONGEST_HEAD):  # Closing on unread bytes would lose the answer.
                    pass
        writer.transport.abort()
        clients.remove(writer)

    async def forever() -> None:
        server = await asyncio.start_server(converse, sock=listener, backlog=128, limit=_CHUNK)
        await server.serve_forever()

    asyncio.run(forever())


async def _response(reader: asyncio.StreamReader, routes: Routes, queries: Queries) -> bytes:
    peer, request = h11.Connection(h11.SERVER, _LONGEST_HEAD), None
    try:
        async with asyncio.timeout(_HEAD_SECONDS):
            while (request := peer.next_event()) is h11.NEED_DATA and (data := await reader.read(_CHUNK)):
                peer.receive_data(data)
        if isinstance(request, h11.Request):
            answer = await _answer(request, routes, queries)
        else:
            answer = _refusal(400, "cut short")
    except TimeoutError:
        answer = _refusal(408, f"not complete within {_HEAD_SECONDS:g} s")
    except h11.RemoteProtocolError as error:
        if error.error_status_hint == 431:
            answer = _refusal(431, f"the request line and headers exceed {_LONGEST_HEAD} bytes")
        else:
            answer = _refusal(400, f"not plain HTTP/1.1: {error!s:.100}")
    headers = [
        ("Content-Type", answer.content_type),
        ("Content-Length", str(len(answer.body))),
        ("Allow", "GET, HEAD"),
        ("Connection", "close"),
    ]
    phrase = HTTPStatus(answer.status).phrase
    head = peer.send(h11.Response(status_code=answer.status, reason=phrase, headers=headers))
    return head if isinstance(request, h11.Request) and request.method == b"HEAD" else head + answer.body


async def _answer(request: h11.Request, routes: Routes, queries: Queries) -> HttpAnswer:
    path, _, query = request.target.decode().partition("?")
    if not (route := routes.get(path)):
        return _refusal(404, f"no such path; there are {', '.join(routes)}")
    if request.method not in (b"GET", b"HEAD"):
        return _refusal(405, "only GET and HEAD are allowed")
    headers = dict(request.headers)
    if b"transfer-encoding" in headers or int(headers.get(b"content-length", 0)):
        return _refusal(413, "the agent takes no body")
    return await queries[path](dict(parse_qsl(query))) if query and path in queries else route()


def _refusal(status: int, cause: str) -> HttpAnswer:
    return HttpAnswer(status, f"bad request: {cause}\n".encode())
