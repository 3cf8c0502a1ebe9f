"""The flags of `serve` that say where its certificate comes from."""

import re
from collections.abc import Callable
from datetime import timedelta
from functools import wraps
from pathlib import Path
from typing import Any

import click

from certs.files import BrokenPairError, FileCertificates
from certs.lifetimes import Lifetimes, parse_lifetime
from certs.managed import ManagedCertificates
from certs.shared_ca import Names
from kubeio.client import Client
from kubeio.commands import CommandError

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_FILE_FLAGS = ("--tls-cert", "--tls-key")
_CA_FLAGS = ("--ca-secret", "--namespace", "--service", "--webhook-configuration")
_LIFETIME_FLAGS = ("--ca-lifetime", "--cert-lifetime")


def _name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", text):
        raise ValueError(f"{text!r} is not the name of a Kubernetes object")
    return text


def _option(flag: str, kind: Any, metavar: str, text: str) -> Callable[[Any], Any]:
    return click.option(flag, type=kind, metavar=metavar, help=text)


_OPTIONS = (
    _option("--tls-cert", _FILE, "FILE", "The serving certificate, in PEM. Loaded again when it changes."),
    _option("--tls-key", _FILE, "FILE", "Its private key, in PEM."),
    _option("--ca-secret", _name, "NAME", "Instead of files: keep a CA in this Secret, and sign with it."),
    _option(
        "--namespace",
        _name,
        "NAME",
        "The namespace of that Secret, the Service and the counts for `report`.",
    ),
    _option("--service", _name, "NAME", "The Service through which the API server calls."),
    _option("--webhook-configuration", _name, "NAME", "The configurations whose caBundle to keep current."),
    _option("--ca-lifetime", parse_lifetime, "DURATION", "How long each CA lasts.  [default: 365d]"),
    _option(
        "--cert-lifetime", parse_lifetime, "DURATION", "How long a serving certificate lasts.  [default: 24h]"
    ),
)


def certificate_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags, and passes the command `certificates` in their place.

    The command gets the value of `--namespace` too.
    """

    @wraps(command)
    def with_certificates(**options: Any) -> None:
        flags = (*_FILE_FLAGS, *_CA_FLAGS, *_LIFETIME_FLAGS)
        values = {flag: options.pop(flag[2:].replace("-", "_")) for flag in flags}
        given = {flag: value for flag, value in values.items() if value is not None}
        command(certificates=_choose(given), namespace=given.get("--namespace"), **options)

    decorated: Callable[..., None] = with_certificates
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated


def _choose(given: dict[str, Any]) -> FileCertificates | ManagedCertificates:
    # The namespace goes with either source, so it chooses neither.
    choosing = [flag for flag in given if flag != "--namespace"]
    if not choosing:
        raise click.UsageError(f"give {' and '.join(_FILE_FLAGS)}, or all of {', '.join(_CA_FLAGS)}")
    first = choosing[0]
    required = _FILE_FLAGS if first in _FILE_FLAGS else _CA_FLAGS
    if first in _FILE_FLAGS and (others := [flag for flag in choosing if flag not in _FILE_FLAGS]):
        raise click.UsageError(f"{first} cannot be combined with {', '.join(others)}")
    if missing := [flag for flag in required if flag not in given]:
        raise click.UsageError(f"{first} also needs {', '.join(missing)}")

    if first in _FILE_FLAGS:
        try:
            return FileCertificates(given["--tls-cert"], given["--tls-key"])
        except BrokenPairError as error:
            raise CommandError(error, 2) from error

    Client()  # To fail here in one line, and not in the worker.
    names = Names(
        given["--namespace"], given["--ca-secret"], given["--service"], given["--webhook-configuration"]
    )
    lifetimes = Lifetimes(
        given.get("--ca-lifetime", timedelta(days=365)), given.get("--cert-lifetime", timedelta(hours=24))
    )
    try:
        return ManagedCertificates(names, lifetimes)
    except OSError as error:
        raise CommandError(f"cannot load a certificate without a writable TMPDIR: {error}", 2) from error
