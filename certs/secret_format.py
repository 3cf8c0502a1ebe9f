"""The shared state as the `data` of a Secret."""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated

import msgspec
from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from certs.issuing import KeyPair, certs_pem, key_pem
from certs.rotation import CaState, Retired, Successor
from kubeio.stored import NewerFormatError, read_stored

VERSION = 1
# The version has a key of its own, so that it can be read whatever becomes of the rest.
_VERSION_KEY = "version"
_STATE_KEY = "state.json"

_Time = Annotated[datetime, msgspec.Meta(tz=True)]


class CorruptError(Exception):
    """The Secret holds nothing usable, and may be written again."""


class _Pair(msgspec.Struct, rename="camel", omit_defaults=True):
    cert: str
    key: str
    published_at: _Time | None = None


class _Retired(msgspec.Struct, omit_defaults=True):
    cert: str
    until: _Time | None = None


class _Stored(msgspec.Struct):
    signer: _Pair | None
    successor: _Pair | None
    retired: list[_Retired]


def encode(state: CaState) -> dict[str, str]:
    stored = _Stored(
        _store(state.signer) if state.signer else None,
        _store(state.successor.pair, state.successor.published_at) if state.successor else None,
        [_Retired(certs_pem([old.cert]).decode(), old.until) for old in state.retired],
    )
    values = {_VERSION_KEY: str(VERSION).encode(), _STATE_KEY: msgspec.json.encode(stored)}
    return {key: b64encode(value).decode() for key, value in values.items()}


def decode(data: Mapping[str, str]) -> CaState:
    try:
        stored = read_stored(
            b64decode(data.get(_STATE_KEY, "")), _Stored, VERSION, b64decode(data[_VERSION_KEY])
        )
        return CaState(
            _load(stored.signer) if stored.signer else None,
            Successor(_load(stored.successor), stored.successor.published_at) if stored.successor else None,
            tuple(
                Retired(x509.load_pem_x509_certificate(old.cert.encode()), old.until)
                for old in stored.retired
            ),
        )
    except NewerFormatError:
        raise
    except KeyError as error:
        raise CorruptError(f"it has no key {error}") from error
    except (ValueError, TypeError, RecursionError, UnsupportedAlgorithm, x509.InvalidVersion) as error:
        raise CorruptError(str(error)) from error


def _store(pair: KeyPair, published_at: datetime | None = None) -> _Pair:
    return _Pair(certs_pem([pair.cert]).decode(), key_pem(pair.key).decode(), published_at)


def _load(stored: _Pair) -> KeyPair:
    cert = x509.load_pem_x509_certificate(stored.cert.encode())
    key = load_pem_private_key(stored.key.encode(), password=None)
    if not isinstance(key, ec.EllipticCurvePrivateKey) or key.public_key() != cert.public_key():
        raise ValueError("a CA's key does not belong to its certificate")
    try:
        cert.verify_directly_issued_by(cert)
    except InvalidSignature:
        raise ValueError("a CA's certificate does not match its own signature") from None
    return KeyPair(cert, key)
