"""Reads kubeconfig files and merges them as kubectl does: the first file that sets a name wins."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct, field

from kubeio.documents import DocumentError, load_documents, read_limited
from kubeio.objects import Json

T = TypeVar("T")

_MOST_BYTES = 64 * 2**20


class ClusterEntry(Struct, rename="kebab"):
    server: str = ""
    tls_server_name: str = ""
    insecure_skip_tls_verify: bool = False
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    proxy_url: str = ""
    disable_compression: bool = False
    extensions: list[Json] = []


class ExecVariable(Struct):
    name: str
    value: str = ""


class Exec(Struct, rename="camel"):
    command: str
    api_version: str
    args: list[str] = []
    env: list[ExecVariable] = []
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: Literal["Never", "IfAvailable", "Always", ""] = ""


class AuthProvider(Struct):
    name: str
    config: dict[str, str] = {}


class User(Struct, rename="kebab"):
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    token: str = ""
    token_file: str = field(default="", name="tokenFile")
    username: str = ""
    password: str = ""
    exec: Exec | None = None
    auth_provider: AuthProvider | None = None
    as_user: str = field(default="", name="as")
    as_uid: str = ""
    as_groups: list[str] = []
    as_user_extra: dict[str, list[str]] = {}


class _Context(Struct):
    cluster: str = ""
    user: str = ""


class _File(Struct, rename="kebab"):
    """Entries stay unread until they are used, so that a slip in another cluster's costs nothing."""

    kind: Literal["Config", ""] = ""
    current_context: str = ""
    clusters: list[Json] = []
    users: list[Json] = []
    contexts: list[Json] = []


@dataclass(frozen=True)
class Choice:
    """One context. The paths in its cluster and its user are absolute."""

    context: str
    cluster: ClusterEntry
    user: User


def choose(paths: Sequence[Path], context: str | None) -> Choice:
    """Raises `ValueError` or `OSError`, whose message never holds a secret."""
    files = [(path.absolute().parent, _read(path, named=len(paths) > 1)) for path in paths]
    name = context or next((file.current_context for _, file in files if file.current_context), "")
    if not name:
        raise ValueError("it sets no current-context")
    if not (found := _entry(files, "context", name, _Context)):
        raise ValueError(f"it has no context {name!r}")
    names, _ = found

    if not (found_cluster := _entry(files, "cluster", names.cluster, ClusterEntry)):
        raise ValueError(f"it has no cluster {names.cluster!r}, which the context {name!r} names")
    cluster, folder = found_cluster
    cluster.certificate_authority = _beside(folder, cluster.certificate_authority)

    user, folder = _entry(files, "user", names.user, User) or (User(), folder)
    user.client_certificate = _beside(folder, user.client_certificate)
    user.client_key = _beside(folder, user.client_key)
    user.token_file = _beside(folder, user.token_file)
    if user.exec and "/" in user.exec.command:  # A bare name is looked up in PATH.
        user.exec.command = _beside(folder, user.exec.command)
    return Choice(name, cluster, user)


def _read(path: Path, *, named: bool) -> _File:
    try:
        with path.open("rb") as file:
            documents = load_documents(read_limited(file, _MOST_BYTES))
        # kubectl reads only the first document.
        return msgspec.convert(_without_nulls(documents[0] or {}) if documents else {}, _File)
    except (DocumentError, msgspec.ValidationError, RecursionError) as error:
        raise ValueError(f"{path}: {error}" if named else str(error)) from None


def _entry(
    files: Sequence[tuple[Path, _File]], kind: str, name: str, shape: type[T]
) -> tuple[T, Path] | None:
    for folder, file in files:
        entries = [entry for entry in getattr(file, f"{kind}s") if entry.get("name", "") == name]
        if len(entries) > 1:
            raise ValueError(f"one file has {len(entries)} {kind}s named {name!r}")
        if not entries:
            continue
        if kind not in entries[0] and len(entries[0]) > 1:
            raise ValueError(f"Expected key {kind} in the {kind} {name!r}")
        try:
            return msgspec.convert(entries[0].get(kind, {}), shape), folder
        except msgspec.ValidationError as error:
            raise ValueError(f"in the {kind} {name!r}: {error}") from None
    return None


def _without_nulls(value: Any) -> Any:
    """kubectl writes `null` for what is not set."""
    if isinstance(value, dict):
        return {str(key): _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list | tuple) else value


def _beside(folder: Path, path: str) -> str:
    return str(folder / path) if path else ""
