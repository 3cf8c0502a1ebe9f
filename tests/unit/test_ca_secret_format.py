import json
from base64 import b64decode, b64encode
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from certs.issuing import new_authority
from certs.rotation import CaState, Retired, Successor
from certs.secret_format import CorruptError, decode, encode
from kubeio.stored import NewerFormatError

NOW = datetime(2030, 1, 1, 0, 0, 0, 5, tzinfo=UTC)
A, B, C = (new_authority(NOW, timedelta(days=9)) for _ in range(3))
STATE = CaState(A, Successor(B, NOW), (Retired(C.cert, NOW), Retired(B.cert)))
DATA = encode(STATE)


def b64(text):
    return b64encode(text.encode()).decode()


def test_a_state_survives_with_its_keys():
    state = decode(DATA)
    assert state == STATE
    assert state.signer.key.private_numbers() == A.key.private_numbers()
    assert b64decode(DATA["version"]) == b"1"


@pytest.mark.parametrize("version", ["2", "10\n"])
def test_a_newer_format_is_told_from_corruption_whatever_else_it_holds(version):
    with pytest.raises(NewerFormatError, match="it has version"):
        decode({"version": b64(version)})


@pytest.mark.parametrize(
    "data",
    [
        {},
        {"version": b64("1")},
        {**DATA, "version": b64("one")},
        {**DATA, "state.json": b64("[]")},
        {**DATA, "state.json": b64('{"unknown":' + "[" * 100_000)},
        {**DATA, "state.json": DATA["state.json"][:400]},
    ],
)
def test_corruption(data):
    with pytest.raises(CorruptError):
        decode(data)


def test_a_key_of_another_ca_is_corruption():
    stored = json.loads(b64decode(DATA["state.json"]))
    stored["signer"]["key"] = stored["successor"]["key"]
    with pytest.raises(CorruptError, match="key does not belong"):
        decode({**DATA, "state.json": b64(json.dumps(stored))})


@given(st.integers(0, 1100), st.sampled_from(b"Az9+/\xff\x00"))
def test_a_damaged_byte_never_yields_another_signer(position, byte):
    raw = bytearray(b64decode(DATA["state.json"]))
    raw[position] = byte
    try:
        state = decode({**DATA, "state.json": b64encode(raw).decode()})
    except CorruptError:
        return
    assert state.signer.cert.tbs_certificate_bytes == A.cert.tbs_certificate_bytes
    assert state.signer.key.private_numbers() == A.key.private_numbers()
