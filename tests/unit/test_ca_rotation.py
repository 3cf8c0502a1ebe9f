from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store, VerificationError
from hypothesis import given, settings
from hypothesis import strategies as st

from certs.issuing import is_due, new_authority, new_leaf
from certs.lifetimes import Lifetimes, parse_lifetime
from certs.rotation import CaState, Retired, Successor, advance, choose_issuer, recovered

START = datetime(2030, 1, 1, tzinfo=UTC)
DAY, MINUTE, SECOND = timedelta(days=1), timedelta(minutes=1), timedelta(seconds=1)
LIFETIMES = Lifetimes(authority=90 * DAY, leaf=DAY)
HOST = "gpuwarden.system.svc"


def step(state, now, published=None, lifetimes=LIFETIMES, **options):
    published = [state.bundle] if published is None else published
    return advance(
        state, published, now, lifetimes, lambda: new_authority(now, lifetimes.authority), **options
    )


def verify(leaf, bundle, now, host=HOST):
    PolicyBuilder().store(Store(bundle)).time(now).build_server_verifier(x509.DNSName(host)).verify(leaf, [])


@pytest.fixture
def old():
    return new_authority(START, 90 * DAY)


def test_nothing_happens_before_two_thirds_of_life(old):
    assert step(CaState(old), START + 60 * DAY - SECOND) == CaState(old)


def test_a_rotation_publishes_then_signs_then_drops(old):
    due = START + 60 * DAY
    state = step(CaState(old), due)
    new = state.successor.pair
    assert (state.signer, state.bundle) == (old, [old.cert, new.cert])

    state = step(state, due)
    assert step(state, due + 59 * SECOND).signer == old

    state = step(state, due + MINUTE)
    assert (state.signer, state.successor, state.bundle) == (new, None, [old.cert, new.cert])
    assert step(state, due + MINUTE + DAY - SECOND) == state
    assert step(state, due + MINUTE + DAY) == CaState(new)


def test_a_successor_that_one_hook_lacks_never_signs(old):
    state = step(CaState(old), START + 60 * DAY)
    for day in range(60, 90):
        state = step(state, START + day * DAY, published=[state.bundle, [old.cert]])
        assert choose_issuer(state, old) == old


def test_the_wait_begins_again_when_the_successor_is_taken_out_of_a_bundle(old):
    new = new_authority(START, 90 * DAY)
    state = step(CaState(old, Successor(new, START)), START + 50 * SECOND, published=[[old.cert]])
    state = step(state, START + 55 * SECOND)
    assert step(state, START + 114 * SECOND).signer == old
    assert step(state, START + 115 * SECOND).signer == new


def test_a_stamp_from_a_clock_that_was_ahead_does_not_stall_the_rotation(old):
    new = new_authority(START, 90 * DAY)
    state = step(CaState(old, Successor(new, START + 40 * DAY)), START)
    assert step(state, START + MINUTE).signer == new


def test_forcing_starts_one_rotation(old):
    state = step(CaState(old), START, forced=True)
    assert state.signer == old and state.successor
    assert step(state, START, forced=True).successor.pair == state.successor.pair


def test_a_shortened_lifetime_applies_to_the_present_ca(old):
    short = Lifetimes(authority=MINUTE, leaf=20 * SECOND)
    assert not step(CaState(old), START + 39 * SECOND, lifetimes=short).successor
    assert step(CaState(old), START + 40 * SECOND, lifetimes=short).successor


@pytest.mark.parametrize("now", [START + 400 * DAY, START - DAY], ids=["slept", "clock set back"])
def test_cas_that_are_not_valid_now_give_way_at_once(old, now):
    others = [new_authority(START, 90 * DAY) for _ in range(2)]
    state = step(CaState(old, Successor(others[0], START), (Retired(others[1].cert),)), now)
    issuer = choose_issuer(state, old)
    assert state.bundle == [issuer.cert]
    verify(new_leaf(issuer, [HOST], now, DAY).cert, state.bundle, now)


def test_after_a_lost_secret_a_running_replica_keeps_its_ca_until_the_new_one_is_trusted(old):
    state = step(recovered([[old.cert], [], [old.cert]]), START)
    new = state.successor.pair
    assert state.bundle == [old.cert, new.cert]
    assert (choose_issuer(state, old), choose_issuer(state, None)) == (old, new)

    state = step(step(state, START + 5 * DAY), START + 5 * DAY + MINUTE)
    assert choose_issuer(state, old) == new
    assert state.bundle == [old.cert, new.cert]
    assert step(state, START + 6 * DAY + MINUTE) == CaState(new)


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from(["wait"] * 6 + ["force", "lose"]), min_size=120, max_size=120), st.integers(0, 4)
)
def test_an_api_server_that_lags_accepts_the_leaf_at_every_moment(events, lag):
    lifetimes = Lifetimes(authority=MINUTE, leaf=20 * SECOND)
    issuer = new_authority(START, MINUTE)
    state, leaf = CaState(issuer), new_leaf(issuer, [HOST], START, lifetimes.leaf)
    history, issuers = [state.bundle] * 5, set()
    for second, event in enumerate(events):
        now = START + second * SECOND
        # Each loss begins the wait again, so losses without end would outlast any CA.
        if event == "lose" and state.signer and not state.successor:
            state = recovered([state.bundle])
        state = step(state, now, lifetimes=lifetimes, forced=event == "force")
        history.append(state.bundle)
        chosen = choose_issuer(state, issuer)
        if chosen != issuer or is_due(leaf.cert, now, lifetimes.leaf):
            issuer, leaf = chosen, new_leaf(chosen, [HOST], now, lifetimes.leaf)
        issuers.add(issuer.cert)
        verify(leaf.cert, history[-1 - lag], now)
    assert len(issuers) >= 3


def test_a_leaf_is_good_for_its_host_only_and_under_a_slow_clock(old):
    leaf = new_leaf(old, [HOST], START, DAY).cert
    verify(leaf, [old.cert], START - 30 * MINUTE)
    with pytest.raises(VerificationError):
        verify(leaf, [old.cert], START, host="other.system.svc")


def test_a_leaf_is_due_at_two_thirds_and_never_outlives_its_ca(old):
    leaf = new_leaf(old, [HOST], START, DAY).cert
    assert not is_due(leaf, START + timedelta(hours=16) - SECOND, DAY)
    assert is_due(leaf, START + timedelta(hours=16), DAY)
    assert new_leaf(old, [HOST], START + 89 * DAY, 7 * DAY).cert.not_valid_after_utc == START + 90 * DAY


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("1h30m", 5400), ("365d", 31_536_000)])
def test_lifetimes_are_read(text, seconds):
    assert parse_lifetime(text).total_seconds() == seconds


@pytest.mark.parametrize("text", ["", "60", "1y", "-1h", "1.5h", "9s", "3651d", "999999999d999999999d"])
def test_a_bad_lifetime_is_named(text):
    with pytest.raises(ValueError, match=f"^'{text}' is not "):
        parse_lifetime(text)
