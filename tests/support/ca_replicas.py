"""Real servers that keep their own CA, and a client that writes through them without a pause."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime

from cryptography import x509

from dev.control_plane import NODES
from dev.processes import wait_until
from dev.webhook import Webhook, unverified_context, unverified_pool
from kubeio.errors import ApiError
from tests.support.children import SharedSeconds


class CaClock:
    """The replicas' time, which stands still between steps.

    The API server keeps the real time. Certificates are backdated, so this may run up to an hour ahead.
    """

    def __init__(self, file):
        self._start, self._passed = int(datetime.now(UTC).timestamp()), SharedSeconds(file)
        self.code = (
            "import datetime, types, certs.managed\n"
            f"now = lambda zone: datetime.datetime.fromtimestamp({self._start} + {self._passed.code}, zone)\n"
            "certs.managed.datetime = types.SimpleNamespace(now=now)"
        )

    def now(self):
        return datetime.fromtimestamp(self._start + self._passed.value, UTC)

    def go_to(self, minute):
        self._passed.set(minute * 60)

    def add_minute(self):
        self._passed.set(self._passed.value + 60)


def replica(site, *flags):
    own_ca = [
        "--ca-secret=ca",
        f"--namespace={site.name}",
        "--service=webhook",
        f"--webhook-configuration={site.name}",
    ]
    plane = site.plane
    server = Webhook(plane.folder, plane.pki, kubeconfig=site.kubeconfig, tls_flags=[*own_ca, *flags])
    server.http = unverified_pool()
    return server


@contextmanager
def started_together(replicas):
    with ExitStack() as cleanup:
        with ThreadPoolExecutor(len(replicas)) as pool:
            list(pool.map(cleanup.enter_context, replicas))
        yield replicas


def served(server):
    with (
        socket.create_connection(("127.0.0.1", server.port), timeout=30) as plain,
        unverified_context().wrap_socket(plain) as connection,
    ):
        return x509.load_der_x509_certificate(connection.getpeercert(binary_form=True))


class Writer:
    """Writes to a node that the site's hooks select, so that each write calls every one of them."""

    def __init__(self, site):
        self._site = site
        self._node = site.plane.create_node({"site": site.name})
        self.count, self.failures = 0, []

    def write(self):
        self.count += 1
        try:
            self._site.plane.set_labels(self._node, {"count": str(self.count)})
        except ApiError as error:
            self.failures.append(str(error))
            return False
        return True

    @contextmanager
    def steadily(self, also):
        done = threading.Event()

        def keep_writing():
            while not done.wait(0.05):
                self.write()
                also()

        self.failures.clear()
        with ThreadPoolExecutor(1) as pool:
            self._writing = writing = pool.submit(keep_writing)
            try:
                yield
            finally:
                done.set()
            writing.result()

    def go_on(self):
        """Within `steadily`: returns once a whole round, of a write and `also`, has begun and ended."""
        enough = self.count + 2
        wait_until(lambda: self.count >= enough or self._writing.done(), "more writes")
        if self._writing.done():
            self._writing.result()

    def close(self):
        self._site.admin.delete(f"{NODES}/{self._node}")
