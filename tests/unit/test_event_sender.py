"""How many of the webhook's Events wait, for how long, and how fast they leave, on a clock of the test's."""

from collections import Counter
from types import SimpleNamespace

import pytest
from prometheus_client import REGISTRY

from kubeio.errors import ApiError, UnreachableError
from webhook.recording.sender import EventSender

FATES = ("sent", "dropped", "refused")


class Sending:
    """A real sender. This is its clock, and the client that it sends through."""

    def __init__(self):
        self.now, self.failure, self.seconds_a_request = 1000.0, None, 0
        self.sent, self.tries = [], 0
        self.sender = EventSender(self)
        self._before = self._counters()

    def create(self, _path, event):
        self.tries += 1
        if self.failure:
            raise self.failure
        self.sent.append((int(self.now) - 1000, event["number"]))
        self.now += self.seconds_a_request

    def sleep(self, seconds):
        self.now += seconds
        if self.now >= self._until:
            raise InterruptedError

    def add(self, count):
        for number in range(count):
            self.sender.add({"number": number})

    def run_for(self, seconds):
        self._until = self.now + seconds
        with pytest.raises(InterruptedError):
            self.sender.run()

    def counted(self):
        return dict(self._counters() - self._before)

    @staticmethod
    def _counters():
        return Counter(
            {each: REGISTRY.get_sample_value("gpuwarden_events_total", {"result": each}) for each in FATES}
        )


@pytest.fixture
def sending(monkeypatch):
    sending = Sending()
    clock = SimpleNamespace(monotonic=lambda: sending.now, sleep=sending.sleep)
    for module in ("webhook.recording.sender", "kubeio.events"):
        monkeypatch.setattr(f"{module}.time", clock)
    return sending


def test_a_burst_in_an_outage_keeps_its_newest_5000_and_they_leave_at_20_a_second(sending):
    sending.failure = UnreachableError("no answer")
    sending.add(5100)
    sending.run_for(600)
    assert (sending.counted(), sending.tries) == ({"dropped": 100}, 600)

    sending.failure = None
    sending.run_for(300)
    assert [number for _, number in sending.sent] == list(range(100, 5100))
    assert Counter(second for second, _ in sending.sent) == dict.fromkeys(range(600, 850), 20)
    assert sending.counted() == {"dropped": 100, "sent": 5000}


def test_the_time_that_requests_take_does_not_lower_the_rate(sending):
    sending.seconds_a_request = 1 / 32
    sending.add(100)
    sending.run_for(3)
    assert Counter(second for second, _ in sending.sent) == {0: 20, 1: 20, 2: 20}


def test_forbidden_events_wait_a_minute_for_their_right(sending):
    sending.failure = ApiError(403, "Forbidden", "events is forbidden")
    sending.add(3)
    sending.run_for(60)
    assert sending.counted() == {}
    sending.run_for(1)
    assert sending.counted() == {"refused": 3}
