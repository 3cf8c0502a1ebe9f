"""`gpuwarden serve` behind the real API server, with every hook failing closed."""

import os
import signal
import socket
import ssl
import tempfile
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psutil
import pytest
from cryptography import x509

from certs.issuing import certs_pem, new_authority
from certs.rotation import CaState
from certs.secret_format import CorruptError, decode, encode
from dev.chart import settle
from dev.control_plane import RBAC
from dev.pki import Pki
from dev.processes import wait_until
from dev.webhook import Webhook, unverified_pool
from tests.support.api_relay import ApiRelay
from tests.support.ca_replicas import CaClock, Writer, replica, served, started_together
from tests.support.ca_site import CaSite
from tests.support.children import children_run_first, constant

pytestmark = pytest.mark.filterwarnings("ignore::urllib3.exceptions.InsecureRequestWarning")

EXPIRY = "gpuwarden_certificate_expiry_timestamp_seconds"


@pytest.fixture
def site(plane):
    with CaSite(plane) as site:
        yield site


@pytest.fixture
def clock(tmp_path):
    with children_run_first((clock := CaClock(tmp_path / "clock")).code):
        yield clock


@contextmanager
def serving(site, *replicas):
    """Yields a writer once writes go through all the replicas."""
    ports = [server.port for server in replicas]
    site.register(site.mutating, ports)
    site.register(site.validating, ports[:1])
    with started_together(replicas), closing(Writer(site)) as writer:
        settle(site.plane)
        assert writer.write(), writer.failures
        yield writer


def status(server, route):
    return server.http.request("GET", server.url + route).status


@contextmanager
def started_unready(server, cause):
    server.is_ready = lambda: cause in server.process.output()
    with server:
        assert (status(server, "/healthz"), status(server, "/readyz")) == (200, 503)
        yield


def handshake(site, server):
    """The API server keeps its connections, so its calls alone would miss a moment without trust."""
    trusting = ssl.create_default_context(cadata=certs_pem(site.bundles()[0]).decode())
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as plain:
        trusting.wrap_socket(plain, server_hostname=f"webhook.{site.name}.svc").close()


def stored(site):
    """Empty while the Secret is missing or damaged."""
    with suppress(CorruptError):
        return decode((site.admin.find(site.secret) or {}).get("data", {}))
    return CaState()


def issuers(replicas):
    return {served(server).issuer for server in replicas}


def published_successor(site):
    """Its certificate, once the API server trusts it."""
    successor = wait_until(lambda: (new := stored(site).successor) and new.published_at and new, "a new CA")
    settle(site.plane)
    return successor.pair.cert


def let_it_sign(site, replicas, clock, cert):
    clock.add_minute()
    wait_until(lambda: stored(site).signer and stored(site).signer.cert == cert, "the CA to be the signer")
    wait_until(lambda: issuers(replicas) == {cert.subject}, "each replica to serve under it")


def test_replicas_start_together_and_rotate_under_steady_writes_with_no_failed_call(site, clock):
    replicas = [replica(site, "--ca-lifetime=36m", "--cert-lifetime=15m") for _ in range(2)]
    seen = [set(), set()]

    def look():
        for server, leaves in zip(replicas, seen, strict=True):
            handshake(site, server)
            leaves.add(served(server))

    def leaves_last(minutes):
        expiry = clock.now() + timedelta(minutes=minutes)
        wait_until(lambda: all(served(s).not_valid_after_utc == expiry for s in replicas), "new leaves")
        writer.go_on()

    with serving(site, *replicas) as writer:
        with writer.steadily(look):
            let_it_sign(site, replicas, clock, old := published_successor(site))
            leaves_last(14)
            for minute in (10, 20):
                clock.go_to(minute)
                leaves_last(15)

            clock.go_to(24)
            new = published_successor(site)
            writer.go_on()
            assert (issuers(replicas), site.bundles()) == ({old.subject}, [[old, new]] * 3)
            let_it_sign(site, replicas, clock, new)
            leaves_last(15)
            assert site.bundles() == [[old, new]] * 3

            clock.go_to(36)
            wait_until(lambda: site.bundles() == [[new]] * 3, "the old CA to be dropped")
            settle(site.plane)
            leaves_last(15)
        assert writer.failures == []

    assert [len(leaves) for leaves in seen] == [5, 5] and not seen[0] & seen[1]


def test_a_running_pair_heals_its_secret_and_bundles(site, clock):
    replicas = [replica(site) for _ in range(2)]
    with serving(site, *replicas) as writer:
        let_it_sign(site, replicas, clock, published_successor(site))
        for harm in (
            site.ask_for_rotation,
            lambda: site.admin.delete(site.secret),
            lambda: site.admin.patch(site.secret, {"data": {"state.json": "Z2FyYmFnZQ=="}}),
        ):
            old = stored(site).signer.cert
            with writer.steadily(lambda: [handshake(site, server) for server in replicas]):
                harm()
                new = published_successor(site)
                writer.go_on()
                assert new != old and issuers(replicas) == {old.subject}
                let_it_sign(site, replicas, clock, new)
                writer.go_on()
            assert writer.failures == []

        for path in (site.mutating, site.validating):
            site.set_bundle(path, "")
            wait_until(lambda: all(site.bundles()), "the bundle to come back")
        settle(site.plane)
        assert writer.write()


def test_a_replica_heals_a_secret_that_expired_and_its_worker_can_be_killed(site):
    long_ago = datetime.now(UTC) - timedelta(days=800)
    data = encode(CaState(new_authority(long_ago, timedelta(days=365))))
    site.admin.create(site.names.secrets, {"metadata": {"name": "ca"}, "data": data})
    server = replica(site)
    with serving(site, server) as writer:
        first = served(server)
        assert server.metric(EXPIRY) == first.not_valid_after_utc.timestamp()
        assert first.not_valid_after_utc - first.not_valid_before_utc == timedelta(hours=25)

        (worker,) = psutil.Process(server.process.pid).children()
        os.kill(worker.pid, signal.SIGKILL)
        worker.wait(60)
        second = served(server)
        assert second != first and second.issuer == first.issuer
        wait_until(writer.write, "a write through the new worker")


def test_a_replica_that_slept_past_every_expiry_heals_on_waking(site, clock):
    clock.go_to(-120)
    with replica(site, "--ca-lifetime=1h") as server:
        os.killpg(server.process.pid, signal.SIGSTOP)
        (expired,) = stored(site).bundle
        site.register(site.mutating, [server.port])
        clock.go_to(0)
        os.killpg(server.process.pid, signal.SIGCONT)
        with closing(Writer(site)) as writer:
            settle(site.plane)
            wait_until(writer.write, "a write")
        assert expired not in site.bundles()[0]


def test_a_newer_format_keeps_a_running_replica_serving_and_a_new_one_unready(site):
    running, late = replica(site), replica(site)
    complaint = "it has version 2, and this release reads 1; run the newer release, or delete the Secret"
    with serving(site, running) as writer:
        site.admin.patch(site.secret, {"data": {"version": "Mg=="}})
        versions = site.versions()
        wait_until(lambda: complaint in running.process.output(), "the complaint")
        assert running.is_ready() and writer.write()

        with started_unready(late, complaint):
            assert site.versions() == versions
            site.admin.delete(site.secret)
            wait_until(lambda: status(late, "/readyz") == 200, "readiness")


def test_a_replica_that_may_not_publish_its_ca_is_unready_and_says_why(site):
    site.register(site.mutating, [1])
    rule = {
        "apiGroups": ["admissionregistration.k8s.io"],
        "resources": ["mutatingwebhookconfigurations", "validatingwebhookconfigurations"],
        "verbs": ["get", "list", "watch"],
    }
    site.grant_secret("reader")
    site.kubeconfig = site.plane.service_account(site.name, "reader", [rule])
    with started_unready(replica(site), "cannot patch resource"):
        assert site.bundles() == [[]]


def test_a_first_pass_that_never_ends_does_not_keep_a_replica_from_its_probes(site):
    with ApiRelay(site.plane) as relay:
        relay.trickling = True  # No single read times out.
        site.kubeconfig = site.plane.write_kubeconfig(
            {"token": site.plane.token(site.name, "webhook")}, relay.url
        )
        server = replica(site)
        with (
            children_run_first(constant("certs.managed._FIRST_PASS_SECONDS", 0.5)),
            started_unready(server, "the first pass has not ended within 0.5 s"),
        ):
            relay.trickling = False
            wait_until(lambda: status(server, "/readyz") == 200, "the pass to end")


def test_a_replica_that_loses_its_rights_stays_ready_and_renews_its_leaf(site, clock):
    with replica(site, "--cert-lifetime=15m") as server:
        site.admin.delete(f"{RBAC}/namespaces/{site.name}/rolebindings/webhook")
        first = served(server)
        wait_until(lambda: site.ask_for_rotation() or "forbidden" in server.process.output(), "the refusal")
        clock.go_to(10)
        wait_until(lambda: served(server) != first, "a new leaf", interval=0.2)
        assert server.is_ready()


def test_changed_files_are_served_without_a_restart(plane, tmp_path):
    def mount(cert, key):
        """As the kubelet updates a Secret's volume."""
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        (folder / "tls.crt").write_bytes(cert.read_bytes())
        (folder / "tls.key").write_bytes(key.read_bytes())
        (tmp_path / "next").symlink_to(folder)
        (tmp_path / "next").replace(tmp_path / "data")
        return x509.load_pem_x509_certificate(cert.read_bytes())

    first, second = plane.pki.server(), Pki(tmp_path).server()
    good = mount(first.cert, first.key)
    flags = [f"--tls-cert={tmp_path}/data/tls.crt", f"--tls-key={tmp_path}/data/tls.key"]
    with Webhook(tmp_path, plane.pki, tls_flags=flags) as server:
        assert server.metric(EXPIRY) == good.not_valid_after_utc.timestamp()
        mount(second.cert, first.key)
        wait_until(lambda: "keeping the last good certificate" in server.process.output(), "the warning")
        assert served(server) == good and server.is_ready()

        renewed = mount(second.cert, second.key)
        wait_until(lambda: served(server) == renewed, "the new certificate")
        server.http = unverified_pool()
        wait_until(lambda: server.metric(EXPIRY) == renewed.not_valid_after_utc.timestamp(), "the metric")
