"""One pass at a time, at chosen moments, under the rights that the chart grants."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from certs.bundles import publish, read_configurations
from certs.lifetimes import Lifetimes
from certs.shared_ca import SharedCa
from kubeio.client import Client
from kubeio.errors import ApiError
from kubeio.stored import NewerFormatError
from tests.support.ca_site import CaSite

NOW = datetime.now(UTC)
DAY, MINUTE = timedelta(days=1), timedelta(minutes=1)
LATER = NOW + 5 * MINUTE


@pytest.fixture
def site(plane):
    with CaSite(plane) as site:
        site.register(site.mutating, [1, 2])
        site.register(site.validating, [3])
        yield site


def replica(site):
    return SharedCa(Client(str(site.kubeconfig), timeout=60), site.names, Lifetimes(90 * DAY, DAY))


@pytest.fixture
def ca(site):
    """A replica whose first CA is signing."""
    ca = replica(site)
    ca.sync(NOW)
    ca.sync(NOW + MINUTE)
    assert site.bundles() == [[ca.state.signer.cert]] * 3
    return ca


def together(replicas, now):
    start = threading.Barrier(len(replicas))
    with ThreadPoolExecutor(len(replicas)) as pool:
        list(pool.map(lambda ca: (start.wait(), ca.sync(now)), replicas))


def test_replicas_that_act_at_once_agree_on_each_new_ca(site):
    replicas = [replica(site) for _ in range(6)]
    for now, count in ((NOW, 1), (NOW + MINUTE, 1), (NOW + 61 * DAY, 2)):
        together(replicas, now)
        bundle = replicas[0].state.bundle
        assert len(bundle) == count
        assert [ca.state.bundle for ca in replicas] == [bundle] * 6
        assert site.bundles() == [bundle] * 3


def test_only_the_bundle_changes(site):
    before = [site.admin.get(path) for path in (site.mutating, site.validating)]
    replica(site).sync(NOW)
    for old, new in zip(before, map(site.admin.get, (site.mutating, site.validating)), strict=True):
        assert all(hook["clientConfig"].pop("caBundle") for hook in new["webhooks"])
        assert new["webhooks"] == old["webhooks"]
        assert new["metadata"]["annotations"] == {"owner": "chart"}


def test_nothing_is_written_while_nothing_is_due(site, ca):
    versions = site.versions()
    replica(site).sync(NOW + 59 * DAY)
    assert site.versions() == versions
    assert (ca.has_step_due(NOW + 59 * DAY), ca.has_step_due(NOW + 60 * DAY)) == (False, True)


def test_a_replica_with_an_old_view_cannot_take_a_new_ca_out(site, ca):
    site.set_bundle(site.mutating, "")
    old_view = read_configurations(site.admin, site.name)[0]
    ca.sync(NOW + 61 * DAY)
    with pytest.raises(ApiError) as refusal:
        publish(site.admin, old_view, [ca.state.signer.cert])
    assert refusal.value.status == 409


@pytest.mark.parametrize("absent", [["mutating"], ["validating"], ["mutating", "validating"]])
def test_a_configuration_may_be_absent(site, absent):
    for kind in absent:
        site.admin.delete(getattr(site, kind))
    ca = replica(site)
    ca.sync(NOW)
    ca.sync(NOW + MINUTE)
    assert all(bundle == [ca.state.signer.cert] for bundle in [ca.state.bundle, *site.bundles()])


@pytest.mark.parametrize("value", ["", "bm90IFBFTQ=="], ids=["wiped", "garbled"])
def test_a_damaged_bundle_gets_the_same_ca_back(site, ca, value):
    expected = site.bundles()
    site.set_bundle(site.validating, value)
    ca.sync(LATER)
    assert site.bundles() == expected


@pytest.mark.parametrize("damage", [None, {"state.json": "e30="}, {"version": None, "state.json": None}])
def test_a_lost_secret_is_replaced_while_the_old_ca_stays_trusted(site, ca, damage):
    old = ca.state.signer.cert
    if damage:
        site.admin.patch(site.secret, {"data": damage})
    else:
        site.admin.delete(site.secret)
    newcomer = replica(site)
    newcomer.sync(LATER)
    new = newcomer.state.successor.pair.cert
    assert site.bundles() == [[old, new]] * 3
    ca.sync(LATER + MINUTE)
    ca.sync(LATER + MINUTE + DAY)
    assert site.bundles() == [[new]] * 3


def test_a_cluster_that_slept_past_expiry_gets_a_valid_ca_in_one_pass(site, ca):
    ca.sync(NOW + 400 * DAY)
    (cert,) = ca.state.bundle
    assert cert.not_valid_after_utc > NOW + 489 * DAY
    assert site.bundles() == [[cert]] * 3


def test_a_newer_format_is_left_alone_even_when_all_has_expired(site, ca):
    site.admin.patch(site.secret, {"data": {"version": "Mg==", "state.json": None}})
    site.ask_for_rotation("revoke")
    versions = site.versions()
    with pytest.raises(NewerFormatError):
        ca.sync(NOW + 400 * DAY)
    assert site.versions() == versions


def test_a_forced_rotation_takes_the_annotation_and_keeps_the_rest_of_the_secret(site, ca):
    old = ca.state.signer.cert
    site.admin.patch(site.secret, {"metadata": {"annotations": {"note": "mine"}}, "data": {"mine": "eA=="}})
    site.ask_for_rotation()
    ca.sync(LATER)
    assert site.bundles() == [[old, ca.state.successor.pair.cert]] * 3
    secret = site.admin.get(site.secret)
    assert (secret["metadata"]["annotations"], secret["data"]["mine"]) == ({"note": "mine"}, "eA==")


def test_revoking_drops_the_old_ca_at_once(site, ca):
    old = ca.state.signer.cert
    site.ask_for_rotation("revoke")
    ca.sync(LATER)
    (new,) = ca.state.bundle
    assert new != old and site.bundles() == [[new]] * 3
