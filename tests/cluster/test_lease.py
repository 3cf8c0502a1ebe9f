"""Leader election on the real API server. Most candidates are stepped by hand, on clocks of their own."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from dev.processes import wait_until
from kubeio.client import Client
from kubeio.errors import ApiError
from kubeio.lease import Lease
from tests.support.api_relay import ApiRelay
from tests.support.operands import unique

LEASES = "/apis/coordination.k8s.io/v1/namespaces/leases/leases"
# A third of the deadline is the timeout of a request, which a loaded machine must not reach.
PATIENT = {"duration": 150, "renew_deadline": 100}


class Clock:
    def __init__(self, now=0.0):
        self.now = now

    def __call__(self):
        return self.now


class Site:
    def __init__(self, plane):
        self.plane, self.name = plane, unique("lease")
        self.path = f"{LEASES}/{self.name}"
        leases = {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"]}
        rules = [
            {**leases, "resourceNames": [self.name], "verbs": ["get", "patch"]},
            {**leases, "verbs": ["create"]},
        ]
        plane.service_account("leases", self.name, rules)
        self._token = plane.token("leases", self.name)

    def candidate(self, server=None, **options):
        client = Client(str(self.plane.write_kubeconfig({"token": self._token}, server)))
        return Lease(client, "leases", self.name, "pod", **{**PATIENT, **options})

    def stepped(self, now=0.0):
        clock = Clock(now)
        lease = self.candidate(clock=clock)

        def leads_at(seconds):
            clock.now = now + seconds
            lease.step()
            return lease.is_leader

        return lease, clock, leads_at

    def spec(self):
        return self.plane.admin.get(self.path)["spec"]


@pytest.fixture
def site(plane):
    return Site(plane)


def test_of_many_at_once_one_leads_though_all_have_one_name(site):
    candidates = [site.candidate(clock=Clock()) for _ in range(6)]
    for _round in ("the Lease is created", "it was released"):
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(Lease.step, candidates))
        [leader] = [each for each in candidates if each.is_leader]
        assert site.spec()["holderIdentity"] == leader.identity
        leader.stop()
        candidates.remove(leader)
    assert site.spec()["leaseTransitions"] == 1


def test_a_rival_waits_out_the_last_renewal_that_it_saw(site):
    (first, clock, first_leads_at), (_, _, rival_leads_at) = site.stepped(), site.stepped(1e6)
    assert first_leads_at(0) and not rival_leads_at(0)
    assert first_leads_at(90) and not rival_leads_at(200)
    clock.now = 189
    assert first.term == 1
    clock.now = 190
    assert first.term is None
    assert not rival_leads_at(349) and rival_leads_at(350)
    assert not first_leads_at(350)


def test_a_lapse_begins_a_new_term(site):
    lease, _, leads_at = site.stepped()
    assert [(leads_at(seconds), lease.term) for seconds in (0, 90, 200)] == [(True, 1), (True, 1), (True, 2)]


@pytest.mark.parametrize("stamp", ["2001-01-01T00:00:00.000000Z", "2999-01-01T00:00:00.000000Z"])
def test_the_holders_duration_counts_and_its_clock_does_not(site, stamp):
    spec = {"holderIdentity": "other", "leaseDurationSeconds": 600, "renewTime": stamp}
    site.plane.admin.create(LEASES, {"metadata": {"name": site.name}, "spec": spec})
    _, _, leads_at = site.stepped()
    assert [leads_at(seconds) for seconds in (0, 599, 600)] == [False, False, True]


def test_a_deleted_lease_makes_no_second_leader(site):
    (_, _, first_leads_at), (_, _, rival_leads_at) = site.stepped(), site.stepped()
    assert first_leads_at(0) and not rival_leads_at(0)
    assert first_leads_at(90) and first_leads_at(140)
    site.plane.admin.delete(site.path)
    assert not rival_leads_at(160)
    assert first_leads_at(160) and not rival_leads_at(180)


def test_a_holder_that_finds_another_stops_at_once_and_releases_nothing(site):
    lease, _, leads_at = site.stepped()
    assert leads_at(0)
    site.plane.admin.patch(site.path, {"spec": {"holderIdentity": "other"}})
    assert not leads_at(1)
    lease.stop()
    assert site.spec()["holderIdentity"] == "other"


def test_a_late_answer_does_not_lengthen_the_hold(site):
    with ApiRelay(site.plane) as relay:
        # The relay's record of requests is the clock: each write takes 110 s to be answered.
        lease = site.candidate(relay.url, clock=lambda: 110 * sum("POST" in line for line in relay.requests))
        lease.step()
    assert (site.spec()["holderIdentity"], lease.is_leader) == (lease.identity, False)


def test_a_holder_stops_leading_while_the_server_hangs_and_a_rival_takes_over(site):
    clock = Clock()
    with ApiRelay(site.plane) as relay:
        first = site.candidate(relay.url, duration=900, renew_deadline=600, interval=0.05, clock=clock)
        first.start()
        try:
            wait_until(lambda: first.is_leader, "the first term")
            relay.holding = True
            wait_until(lambda: relay.has_held, "a request that hangs")
            clock.now = 600
            assert not first.is_leader
            rival, _, rival_leads_at = site.stepped()
            assert not rival_leads_at(0) and rival_leads_at(900)
        finally:
            relay.holding = False
            first.stop(60)
    assert (site.spec()["holderIdentity"], first.is_leader) == (rival.identity, False)


def test_a_clean_stop_hands_over_without_a_wait(site):
    first, second = (site.candidate(duration=900, renew_deadline=600, interval=0.05) for _ in range(2))
    first.start()
    wait_until(lambda: first.is_leader, "the first term")
    second.start()
    first.stop(60)
    assert not first.is_leader
    wait_until(lambda: second.is_leader, "the second term")
    second.stop(60)
    assert "holderIdentity" not in site.spec()


def test_a_missing_right_is_named(plane):
    plane.ensure_account("leases")
    lease = Lease(Client(str(plane.user("nobody", []))), "leases", "any", "pod")
    with pytest.raises(ApiError, match='cannot get resource "leases"'):
        lease.step()
    assert not lease.is_leader
