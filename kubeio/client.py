"""JSON requests to the API server.

The generated API classes of the `kubernetes` package are slow to import, and drop fields that they do not
know, so objects stay plain dicts.
"""

import copy
import json
import math
import random
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from enum import StrEnum
from functools import partial
from typing import Any, Self
from urllib.parse import urlencode

import urllib3

from kubeio.answers import failure, json_object
from kubeio.credentials import Connection, connect
from kubeio.errors import ApiError, CutOffError, UnreachableError
from kubeio.impersonation import NOBODY, Impersonation
from kubeio.objects import Json
from kubeio.paging import Body, walk

Params = Mapping[str, str | int]
Decode = Callable[[bytes | bytearray], Json | None]

JSON = "application/json"
TABLE = "application/json;as=Table;g=meta.k8s.io;v=v1"
METADATA_LIST = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"

# The kernel notices a vanished peer within 8 s, at no cost to the API server. macOS has no TCP_KEEPIDLE.
_SOCKET_OPTIONS = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in (("TCP_NODELAY", 1), ("TCP_KEEPIDLE", 4), ("TCP_KEEPINTVL", 2), ("TCP_KEEPCNT", 2))
    if hasattr(socket, name)
]
_CONNECT_TIMEOUT = 4.0
_KUBECTLS_CONNECT_TIMEOUT = 30.0
# A socket takes no timeout of more than 24 days.
_AS_GOOD_AS_NEVER = 1e6
_MOST_TRIES = 10
_USUAL_RETRY_AFTER = 1.0
_HEADERS = {"Accept": JSON, "Content-Type": JSON, "User-Agent": "gpuwarden"}


class PatchType(StrEnum):
    MERGE = "application/merge-patch+json"
    STRATEGIC = "application/strategic-merge-patch+json"
    JSON = "application/json-patch+json"
    APPLY = "application/apply-patch+yaml"


class Client:
    """Safe to share between threads, but not across a fork. Every failure is a `KubeError`.

    A request that the server turns away as too busy is sent again when the server says, for as long as
    that fits into `timeout`, which is also how long an answer may fall silent.

    `limit` takes its place, and is kubectl's `--request-timeout`: the server is also told to end each request
    after that many seconds. It may be infinite, and does not end a watch.
    """

    def __init__(
        self,
        kubeconfig: str | None = None,
        context: str | None = None,
        *,
        timeout: float = 15.0,
        acting: Impersonation = NOBODY,
        limit: float | None = None,
    ) -> None:
        self._kubeconfig, self._acting, self._limit = kubeconfig, acting, limit
        self._timeout, self._most_tries = limit or timeout, _MOST_TRIES
        self._connection = connect(kubeconfig, context, _SOCKET_OPTIONS, self._acting)

    def with_timeout(self, seconds: float) -> Self:
        """A client for the same cluster, with the same credentials and connections."""
        other = copy.copy(self)
        other._timeout = seconds
        return other

    def without_waiting(self) -> Self:
        """Likewise, for requests to which "too many" is an answer, as a disruption budget's is."""
        other = copy.copy(self)
        other._most_tries = 1
        return other

    @property
    def host(self) -> str:
        return self._connection.host

    @property
    def context(self) -> str:
        """The name of the kubeconfig's context in use, or "" with a pod's account."""
        return self._connection.context

    def get(self, path: str, params: Params | None = None, *, accept: str = JSON) -> Json:
        return self._json("GET", path, params=params, headers={"Accept": accept})

    def find(self, path: str) -> Json | None:
        """The object, or None if it does not exist."""
        try:
            return self.get(path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def pages(
        self,
        path: str,
        params: Params | None = None,
        *,
        limit: int = 250,
        accept: str = JSON,
        snapshot: bool = False,
        lean: Decode | None = None,
    ) -> Iterator[Json]:
        """Pages of up to `limit` objects, and of fewer where the objects are large.

        The server forgets a list's version after some minutes. The list then goes on from the same name in
        the present state, so no object comes twice, and none is missed that existed throughout. A caller
        that needs every page from one version sets `snapshot`, and gets the server's 410 instead.

        `lean` is for a long list: see `kubeio/lean.py`. The next page is then asked for ahead, and the server
        gives up on it after a minute, so do nothing slow between two items.
        """

        def ask(paging: Params) -> Body:
            query = {**(params or {}), **paging}
            return pieces(self.request("GET", path, params=query, headers={"Accept": accept}, stream=True))

        def pieces(response: urllib3.BaseHTTPResponse) -> Body:
            with closing(response), self._one_line_errors(f"GET {path}"):
                yield from response.stream(2**18, decode_content=True)

        decode = partial(self._object, name=f"GET {path}", decode=lean)
        return walk(ask, decode, limit, snapshot=snapshot, asks_ahead=lean is not None)

    def cached_list(
        self, path: str, params: Params, *, accept: str = JSON, lean: Decode | None = None
    ) -> Json:
        """From the server's cache, which is quick, may lag, and has no pages."""
        query = {**params, "resourceVersion": "0"}
        data = self.request("GET", path, params=query, headers={"Accept": accept}).data
        return self._object(data, f"GET {path}", lean)

    def items(self, path: str, params: Params | None = None, *, accept: str = JSON) -> Iterator[Json]:
        for page in self.pages(path, params, accept=accept):
            yield from page.pop("items", None) or ()

    def create(self, path: str, body: Json, params: Params | None = None) -> Json:
        return self._json("POST", path, params=params, body=body)

    def replace(self, path: str, body: Json, params: Params | None = None) -> Json:
        return self._json("PUT", path, params=params, body=body)

    def patch(
        self,
        path: str,
        body: Json | list[Json],
        kind: PatchType = PatchType.MERGE,
        params: Params | None = None,
    ) -> Json:
        return self._json("PATCH", path, params=params, body=body, headers={"Content-Type": kind.value})

    def delete(self, path: str, params: Params | None = None) -> Json:
        return self._json("DELETE", path, params=params)

    def lines(self, path: str, params: Params, *, silence: float, accept: str = JSON) -> Iterator[bytes]:
        """The lines of a streamed answer. Cut off after `silence` seconds without a byte."""
        # A proxy that compressed the stream would hold each line back until its buffer was full.
        headers = {"Accept": accept, "Accept-Encoding": "identity"}
        response = self.request("GET", path, params=params, headers=headers, timeout=silence, stream=True)
        with closing(response), self._one_line_errors(f"GET {path}", CutOffError):
            yield from response

    def request(
        self,
        method: str,
        path: str,
        *,
        params: Params | None = None,
        body: object = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
        stream: bool = False,
    ) -> urllib3.BaseHTTPResponse:
        """The whole response, for callers that need its headers or their own."""
        seconds = timeout or self._timeout
        # A stream with a timeout of its own is a watch.
        if self._limit and self._limit < _AS_GOOD_AS_NEVER and not (stream and timeout):
            seconds = min(seconds, self._limit)
            params = {**(params or {}), "timeout": f"{math.ceil(seconds * 1000)}ms"}
        target = f"{path}?{urlencode(params)}" if params else path
        payload = None if body is None else json.dumps(body).encode()
        deadline = time.monotonic() + seconds
        name = f"{method} {path}"
        tries, has_reconnected = 0, False
        while True:
            tries += 1
            connection = self._connection
            with self._one_line_errors(name):
                sent = self._headers(connection, headers or {})
                response = connection.pool.request(
                    method,
                    connection.host + target,
                    body=payload,
                    headers=sent,
                    timeout=self._socket_timeout(seconds),
                    retries=False,
                    preload_content=not stream,
                )
                if response.status < 300:
                    return response
                error = self._failure(response, method, name)
            if error.status == 401 and not has_reconnected:  # The token may have been rotated.
                has_reconnected = True
                connection.on_refusal(sent.get("Authorization", ""))
                # By name, because the user may have switched to another cluster's context since.
                self._connection = connect(
                    self._kubeconfig, connection.context or None, _SOCKET_OPTIONS, self._acting
                )
                continue
            pause = _pause(error, method)
            if (
                pause is None
                or tries >= self._most_tries
                or (seconds := deadline - time.monotonic() - pause) <= 0
            ):
                raise error
            time.sleep(pause)

    def _socket_timeout(self, seconds: float) -> urllib3.Timeout:
        to_connect = _KUBECTLS_CONNECT_TIMEOUT if self._limit else _CONNECT_TIMEOUT
        to_read = seconds if seconds < _AS_GOOD_AS_NEVER else None
        return urllib3.Timeout(connect=min(seconds, to_connect), read=to_read)

    @staticmethod
    def _headers(connection: Connection, own: Mapping[str, str]) -> urllib3.HTTPHeaderDict:
        headers = urllib3.HTTPHeaderDict({**_HEADERS, **connection.auth_headers()})
        if connection.compresses:
            headers["Accept-Encoding"] = "gzip"
        headers.update(own)
        if "Impersonate-User" not in headers:
            headers.extend(connection.impersonation)
        return headers

    def _json(self, method: str, path: str, **options: Any) -> Json:
        return self._object(self.request(method, path, **options).data, f"{method} {path}")

    def _object(self, data: bytes | bytearray, name: str, decode: Decode | None = None) -> Json:
        if (answer := (decode or json_object)(data)) is None:
            raise UnreachableError(
                f"{self.host} did not answer with a JSON object; is it an API server? ({name})"
            )
        return answer

    def _failure(self, response: urllib3.BaseHTTPResponse, method: str, name: str) -> ApiError:
        code, status = response.status, json_object(response.data) or {}
        said = status.get("message")
        if code == 401:
            message = f"{self.host} refused the credentials (401); the token may have expired ({name})"
        elif not said:
            message = f"{self.host} answered {code} {response.reason} ({name})"
        elif method != "GET" and code < 429:
            message = str(said)  # The refusal of a write names its object or its webhook.
        else:
            message = f"{said} ({code} for {name})"
        return failure(code, status, message, response.headers.get("Retry-After"))

    @contextmanager
    def _one_line_errors(self, name: str, kind: type[UnreachableError] = UnreachableError) -> Iterator[None]:
        try:
            yield
        except (urllib3.exceptions.HTTPError, OSError) as error:
            self._connection.pool.clear()  # What silenced one connection has likely silenced the idle ones.
            cause = error.__cause__ or error
            raise kind(f"cannot reach the API server at {self.host}: {cause} ({name})") from error


def _pause(error: ApiError, method: str) -> float | None:
    """The seconds until another try, or None for no other. A write that got a 5xx may have been stored."""
    if error.status == 429 or (error.status >= 500 and method == "GET" and error.retry_after is not None):
        asked = _USUAL_RETRY_AFTER if error.retry_after is None else error.retry_after
        return asked + random.uniform(0, 0.25)  # Thousands of nodes must not come back at one instant.
    return None
