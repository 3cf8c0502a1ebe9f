"""JSON requests to the API server.

The generated API classes of the `kubernetes` package cost 20 MiB and most of a second to import, and drop
fields that they do not know, so objects stay plain dicts.
"""

import json
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import StrEnum
from typing import Any
from urllib.parse import urlencode

import urllib3

from kubeio.credentials import connect
from kubeio.errors import ApiError, UnreachableError
from kubeio.objects import Json as Json

Params = Mapping[str, str | int]

JSON = "application/json"
METADATA_LIST = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"

# The kernel notices a vanished peer within 8 s, at no cost to the API server. macOS has no TCP_KEEPIDLE.
_SOCKET_OPTIONS = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in (("TCP_NODELAY", 1), ("TCP_KEEPIDLE", 4), ("TCP_KEEPINTVL", 2), ("TCP_KEEPCNT", 2))
    if hasattr(socket, name)
]
_CONNECT_TIMEOUT = 4.0
_HEADERS = {"Accept": JSON, "Content-Type": JSON, "User-Agent": "gpuwarden"}


class PatchType(StrEnum):
    MERGE = "application/merge-patch+json"
    STRATEGIC = "application/strategic-merge-patch+json"
    JSON = "application/json-patch+json"


class Client:
    """Safe to share between threads, but not across a fork. Every failure is a `KubeError`."""

    def __init__(
        self, kubeconfig: str | None = None, context: str | None = None, *, timeout: float = 15.0
    ) -> None:
        self._source = (kubeconfig, context)
        self._timeout = timeout
        self._connect()

    def _connect(self) -> None:
        self._connection = connect(*self._source, _SOCKET_OPTIONS)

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
        self, path: str, params: Params | None = None, *, limit: int = 250, accept: str = JSON
    ) -> Iterator[Json]:
        query = {**(params or {}), "limit": limit}
        while True:
            page = self.get(path, query, accept=accept)
            yield page
            if not (token := page.get("metadata", {}).get("continue")):
                return
            query["continue"] = token

    def items(self, path: str, params: Params | None = None, *, accept: str = JSON) -> Iterator[Json]:
        for page in self.pages(path, params, accept=accept):
            yield from page.get("items") or ()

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
        """The lines of a streamed answer. Fails after `silence` seconds without a byte."""
        response = self.request(
            "GET", path, params=params, headers={"Accept": accept}, timeout=silence, stream=True
        )
        try:
            with self._one_line_errors():
                yield from response
        finally:
            response.close()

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
        target = f"{path}?{urlencode(params)}" if params else path
        payload = None if body is None else json.dumps(body).encode()
        seconds = timeout or self._timeout

        def send() -> urllib3.BaseHTTPResponse:
            with self._one_line_errors():
                return self._connection.pool.request(
                    method,
                    self.host + target,
                    body=payload,
                    headers={**_HEADERS, **self._connection.auth_headers(), **(headers or {})},
                    timeout=urllib3.Timeout(connect=min(seconds, _CONNECT_TIMEOUT), read=seconds),
                    retries=False,
                    preload_content=not stream,
                )

        response = send()
        if response.status == 401:  # The token may have been rotated since it was read.
            response.drain_conn()
            self._connect()
            response = send()
        if response.status >= 300:
            with self._one_line_errors():
                raise self._failure(response)
        return response

    def _json(self, method: str, path: str, **options: Any) -> Json:
        answer = _json_object(self.request(method, path, **options).data)
        if answer is None:
            raise UnreachableError(f"{self.host} did not answer with a JSON object; is it an API server?")
        return answer

    def _failure(self, response: urllib3.BaseHTTPResponse) -> ApiError:
        status = _json_object(response.data) or {}
        message = status.get("message") or f"{self.host} answered {response.status} {response.reason}"
        if response.status == 401:
            message = f"{self.host} refused the credentials (401); the token may have expired"
        return ApiError(response.status, str(status.get("reason", "")), str(message))

    @contextmanager
    def _one_line_errors(self) -> Iterator[None]:
        try:
            yield
        except (urllib3.exceptions.HTTPError, OSError) as error:
            self._connection.pool.clear()  # What silenced one connection has likely silenced the idle ones.
            cause = error.__cause__ or error
            raise UnreachableError(f"cannot reach the API server at {self.host}: {cause}") from error


def _json_object(data: bytes) -> Json | None:
    try:
        parsed = json.loads(data)
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) else None
