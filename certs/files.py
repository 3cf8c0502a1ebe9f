"""Serves a certificate that someone else renews: cert-manager's, or the user's own."""

import logging
import ssl
import time
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from certs.issuing import is_valid
from certs.serving import Serving
from kubeio.tasks import supervise

log = logging.getLogger(__name__)

_INTERVAL = 1.0
# A Secret holds no more.
_LARGEST_FILE = 1 << 20


class BrokenPairError(Exception):
    """The files cannot be served. The message names the one at fault."""


class FileCertificates:
    def __init__(self, cert: Path, key: Path) -> None:
        """Raises `BrokenPairError`, as there is no last good pair yet."""
        self._cert, self._key = cert, key
        self._loaded = (_read(cert), _read(key))
        self._serving = self._load(*self._loaded)
        self._last_failure = ""

    def start(self) -> None:
        # A worker that is started again inherits the pair from the server's first moment.
        if not self.reload(datetime.now(UTC)):
            self._serving.announce()
        if not self.is_ready():
            log.error("not ready", extra={"cause": self._out_of_date(self._serving.cert)})
        supervise("certificate-files", self._follow)

    def context(self) -> ssl.SSLContext:
        return self._serving.context

    def is_ready(self) -> bool:
        return is_valid(self._serving.cert, datetime.now(UTC))

    def reload(self, now: datetime) -> bool:
        """Whether the files held a new pair that can be served."""
        try:
            # By content: the kubelet swaps a symlink, and a copy may keep its source's time.
            contents = (_read(self._cert), _read(self._key))
            if contents == self._loaded:
                self._last_failure = ""
                return False
            serving = self._load(*contents)
            if not is_valid(serving.cert, now) and is_valid(self._serving.cert, now):
                raise BrokenPairError(self._out_of_date(serving.cert))
        except BrokenPairError as error:
            if str(error) != self._last_failure:
                self._last_failure = str(error)
                log.warning("keeping the last good certificate", extra={"cause": str(error)})
            return False
        self._loaded, self._serving, self._last_failure = contents, serving, ""
        serving.announce()
        return True

    def _follow(self) -> None:
        while True:
            time.sleep(_INTERVAL)
            self.reload(datetime.now(UTC))

    def _load(self, cert_pem: bytes, key_pem: bytes) -> Serving:
        try:
            chain = x509.load_pem_x509_certificates(cert_pem)
        except (ValueError, x509.InvalidVersion) as error:
            raise BrokenPairError(f"{self._cert} holds no PEM certificate, or a damaged one") from error
        try:
            key = load_pem_private_key(key_pem, password=None)
        except TypeError as error:
            raise BrokenPairError(f"{self._key} is encrypted; give a key without a passphrase") from error
        except (ValueError, UnsupportedAlgorithm) as error:
            raise BrokenPairError(f"{self._key} holds no PEM private key, or a damaged one") from error
        try:
            if key.public_key() != chain[0].public_key():
                raise BrokenPairError(f"{self._key} is not the key of the first certificate in {self._cert}")
            return Serving.of(chain, key)
        except (OSError, ValueError, UnsupportedAlgorithm) as error:
            raise BrokenPairError(f"cannot serve {self._cert}: {error}") from error

    def _out_of_date(self, cert: x509.Certificate) -> str:
        start, end = cert.not_valid_before_utc.isoformat(), cert.not_valid_after_utc.isoformat()
        return f"the certificate in {self._cert} is valid only from {start} to {end}"


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise BrokenPairError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > _LARGEST_FILE:
        raise BrokenPairError(f"{path} is larger than 1 MiB")
    return content
