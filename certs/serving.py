"""The certificate that a replica serves at this moment."""

import logging
import ssl
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass

from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.x509 import Certificate
from prometheus_client import Gauge

from certs.issuing import certs_pem, key_pem

log = logging.getLogger(__name__)

_EXPIRY = Gauge(
    "gpuwarden_certificate_expiry_timestamp_seconds",
    "When the certificate that this replica serves expires. 0 until it has one.",
)


@dataclass(frozen=True)
class Serving:
    """Built once for each certificate, as a context costs far more than a handshake."""

    cert: Certificate
    context: ssl.SSLContext

    @classmethod
    def of(cls, chain: Sequence[Certificate], key: PrivateKeyTypes) -> "Serving":
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        with tempfile.NamedTemporaryFile() as file:  # `ssl` loads keys from files only.
            file.write(key_pem(key) + certs_pem(chain))
            file.flush()
            context.load_cert_chain(file.name)
        return cls(chain[0], context)

    def announce(self) -> None:
        expiry = self.cert.not_valid_after_utc
        _EXPIRY.set(expiry.timestamp())
        details = {"issuer": self.cert.issuer.rfc4514_string(), "expires": expiry.isoformat()}
        log.info("serving a new certificate", extra=details)
