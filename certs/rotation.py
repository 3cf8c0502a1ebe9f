"""The life of a CA, as a pure function of the shared state, what is published, and the time.

A CA starts as the successor, which is published but signs nothing. Once the API server trusts it, it becomes
the signer. The signer before it is retired, and stays published for as long as its leaves can live.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from cryptography.x509 import Certificate

from certs.issuing import KeyPair, is_due, is_valid
from certs.lifetimes import Lifetimes

# The `caBundle` of each of our hooks.
Published = Sequence[Sequence[Certificate]]


@dataclass(frozen=True)
class Successor:
    pair: KeyPair
    published_at: datetime | None = None


@dataclass(frozen=True)
class Retired:
    cert: Certificate
    # None while replicas may still sign with it, for want of a signer.
    until: datetime | None = None


@dataclass(frozen=True)
class CaState:
    signer: KeyPair | None = None
    successor: Successor | None = None
    retired: tuple[Retired, ...] = ()

    @property
    def bundle(self) -> list[Certificate]:
        """What the API server should trust, oldest first."""
        pairs = (self.signer, self.successor.pair if self.successor else None)
        return [old.cert for old in self.retired] + [pair.cert for pair in pairs if pair]


def recovered(published: Published) -> CaState:
    """The state after the Secret is lost. Replicas still serve under the CAs that are published."""
    certs = dict.fromkeys(cert for bundle in published for cert in bundle)
    return CaState(retired=tuple(Retired(cert) for cert in certs))


def is_published(cert: Certificate, published: Published) -> bool:
    return all(cert in bundle for bundle in published)


def advance(
    state: CaState,
    published: Published,
    now: datetime,
    lifetimes: Lifetimes,
    new_authority: Callable[[], KeyPair],
    *,
    forced: bool = False,
) -> CaState:
    """The next state, which always has a signer or a successor. Equal to `state` when nothing is due."""
    state = _without_lapsed(state, now)
    if not (successor := state.successor):
        if forced or not state.signer or is_due(state.signer.cert, now, lifetimes.authority):
            return replace(state, successor=Successor(new_authority()))
        return state
    if not is_published(successor.pair.cert, published):
        return replace(state, successor=Successor(successor.pair))
    if successor.published_at is None or successor.published_at > now + lifetimes.settling:
        # The second case is a stamp from a clock that was ahead, which must not hold the rotation up.
        return replace(state, successor=Successor(successor.pair, now))
    if now < successor.published_at + lifetimes.settling:
        return state
    outgoing = (*state.retired, Retired(state.signer.cert)) if state.signer else state.retired
    retired = tuple(Retired(old.cert, old.until or now + lifetimes.leaf) for old in outgoing)
    return CaState(signer=successor.pair, retired=retired)


def choose_issuer(state: CaState, current: KeyPair | None) -> KeyPair | None:
    """The CA for a replica's leaf, given the one that it uses now."""
    if state.signer:
        return state.signer
    if current and current.cert in state.bundle:
        return current
    # Nothing that this replica could serve is trusted, so waiting would protect no call.
    return state.successor.pair if state.successor else None


def _without_lapsed(state: CaState, now: datetime) -> CaState:
    signer, successor = state.signer, state.successor
    return CaState(
        signer if signer and is_valid(signer.cert, now) else None,
        successor if successor and is_valid(successor.pair.cert, now) else None,
        tuple(
            old for old in state.retired if is_valid(old.cert, now) and (old.until is None or now < old.until)
        ),
    )
