"""A write to a node, in words. They say "asked", because the API server may yet fail to store it."""

from collections.abc import Iterator
from typing import NamedTuple

from gpuconfig.outcomes import Outcome
from kubeio.events import LONGEST_MESSAGE, node_event
from kubeio.logs import printable, shorten, shown
from kubeio.objects import Json
from webhook.findings import Ruling
from webhook.recording.writes import Write
from webhook.review import Change

COMPONENT = "gpuwarden-webhook"

_REASONS = {
    Outcome.ALLOWED: "LabelChangeAsked",
    Outcome.WARNED: "LabelChangeWarned",
    Outcome.REPAIRED: "LabelChangeRepaired",
    Outcome.DENIED: "LabelChangeDenied",
}
_MOST_TOLD = 50
_LONGEST_NAME = 253


class _Clause(NamedTuple):
    change: str = ""
    ruling: str = ""


def log_fields(write: Write) -> Json:
    changes = [
        {"key": shorten(key, 320), "live": live and shorten(live), "sent": sent and shorten(sent)}
        for key, live, sent in ((each.key, each.live, each.sent) for each in write.settings[:_MOST_TOLD])
    ]
    return {
        "node": shorten(write.subject, _LONGEST_NAME),
        "writer": write.verdict.writer,
        "user": shorten(write.user, 320),
        "uid": write.review,
        "changes": changes,
    }


def events_of(write: Write) -> list[Json]:
    """One Event, or several if one cannot hold it all. A mere warning of another label makes none."""
    verdict = write.verdict
    is_ruled_on = any(each.finding.enforced is not Outcome.WARNED for each in verdict.rulings)
    if write.kind != "Node" or not (write.settings or is_ruled_on):
        return []
    name, uid = write.subject[:_LONGEST_NAME], write.subject_uid[:_LONGEST_NAME]
    reason, warning = _REASONS[verdict.outcome], verdict.outcome in (Outcome.DENIED, Outcome.WARNED)
    return [
        node_event({"component": COMPONENT}, name, uid, reason, message, warning=warning, at=write.at)
        for message in _messages(_brief(write.user, 200), list(_parts(write)))
    ]


def _parts(write: Write) -> Iterator[_Clause]:
    """Each change beside what was ruled of it, so that the two stay in one Event."""
    rulings = write.verdict.having(Outcome.DENIED) or write.verdict.rulings
    ruled = {ruling.finding.change for ruling in rulings}
    for ruling in rulings[:_MOST_TOLD]:
        yield _Clause(_change(ruling.finding.change), _ruling(ruling))
    others = [change for change in write.settings if change not in ruled]
    yield from (_Clause(_change(change)) for change in others[:_MOST_TOLD])
    if untold := len(rulings[_MOST_TOLD:]) + len(others[_MOST_TOLD:]):
        yield _Clause(f"{untold} more")


def _messages(user: str, parts: list[_Clause]) -> Iterator[str]:
    start = 0
    for end in range(1, len(parts) + 1):
        if end == len(parts) or len(_message(user, parts[start : end + 1])) > LONGEST_MESSAGE:
            yield _message(user, parts[start:end])
            start = end


def _message(user: str, parts: list[_Clause]) -> str:
    changes = ", ".join(dict.fromkeys(part.change for part in parts if part.change))
    rulings = (part.ruling for part in parts if part.ruling)
    return " ".join([f"{user} asked to change {changes or 'the node'}.", *rulings])


def _change(change: Change | None) -> str:
    # A rule may be about a label that stays as it is, because of another that does not.
    if change is None or change.live == change.sent:
        return ""
    return _brief(f"{shorten(change.key, 120)} from {shown(change.live)} to {shown(change.sent)}", 300)


def _ruling(ruling: Ruling) -> str:
    # Whoever may view the namespace `default` reads a Node's Events.
    text = ruling.saying(ruling.finding.public or ruling.finding.message).text
    return f"{ruling.outcome.capitalize()}: {shorten(text, 480).rstrip('.')}."


def _brief(text: str, limit: int) -> str:
    return shorten(printable(text[: limit + 1]), limit)
