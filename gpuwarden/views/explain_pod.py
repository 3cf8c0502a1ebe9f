"""What holds one pod up, as JSON or for a person."""

import shlex
from collections.abc import Iterator

from rich.console import Console

from gpuwarden.fleet.clock import in_utc
from gpuwarden.fleet.stuck_pod.case import Answer, PodCase, PodReason
from gpuwarden.fleet.stuck_pod.pending import why_pending
from gpuwarden.fleet.stuck_pod.placed import why_held
from gpuwarden.objects.pod_messages import PodMessage
from gpuwarden.views.audit import not_checked_json
from gpuwarden.views.terminal import Command, counted, headline, section
from kubeio.logs import named
from kubeio.objects import Json, dig

_FORMAT_VERSION = 1
_MOST_GROUPS_OF_NODES = 12
_STYLES = {
    **dict.fromkeys((PodReason.RUNNING, PodReason.SUCCEEDED), "green"),
    **dict.fromkeys((PodReason.STARTING, PodReason.GATED, PodReason.TERMINATING), "cyan"),
    **dict.fromkeys((PodReason.IN_USE, PodReason.UNKNOWN, PodReason.NOT_TRIED), "yellow"),
}


def answer_for(case: PodCase) -> Answer:
    is_over = dig(case.pod, "status", "phase") in ("Succeeded", "Failed")
    is_waiting = not (case.node_name or is_over or dig(case.pod, "metadata", "deletionTimestamp"))
    return why_pending(case) if is_waiting else why_held(case)


def pod_as_json(case: PodCase, answer: Answer) -> Json:
    known = answer.known
    return {
        "version": _FORMAT_VERSION,
        "pod": case.name,
        "namespace": case.namespace,
        "node": case.node_name or None,
        "summary": _summary(case, answer),
        "reason": answer.reason,
        "resources": dict(case.resources),
        "details": list(answer.details),
        "nodes": [{"names": names, "standing": standing} for standing, names in _groups(answer).items()],
        "messages": [
            {
                "source": each.source,
                "container": each.container or None,
                "reason": each.reason or None,
                "at": each.at and each.at.isoformat(),
                "text": each.text,
            }
            for each in case.quotes
        ],
        "knownCause": known and {"id": known.id, "cause": known.cause, "cure": known.cure},
        "advice": list(answer.advice),
        "commands": list(answer.commands),
        "askAdministrator": list(_for_administrator(case, answer)),
        **not_checked_json(case.unread),
    }


def print_pod(console: Console, case: PodCase, answer: Answer) -> None:
    headline(console, _summary(case, answer), _STYLES.get(answer.reason, "red"))
    section(console, "Details", answer.details)
    groups = [f"{named(names, 3)}: {standing}" for standing, names in _groups(answer).items()]
    if (hidden := len(groups) - _MOST_GROUPS_OF_NODES) > 0:
        groups[_MOST_GROUPS_OF_NODES:] = [f"-o json has {counted(hidden, 'more line')}."]
    section(console, "Nodes", groups)
    section(console, "Messages", map(_attributed, case.quotes))
    cure = [answer.known.cure] if answer.known else []
    section(console, "What to do", [*cure, *answer.advice, *map(Command, answer.commands)])
    section(console, "Ask an administrator", _for_administrator(case, answer))
    section(console, "Not checked", map(str, case.unread))


def _summary(case: PodCase, answer: Answer) -> str:
    return f"{case.namespace}/{case.name} {answer.sentence}"


def _groups(answer: Answer) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name, standing in answer.nodes.items():
        groups.setdefault(standing, []).append(name)
    return groups


def _attributed(quote: PodMessage) -> str:
    who = " ".join(filter(None, (quote.source, quote.container)))
    notes = ", ".join(filter(None, (quote.reason, in_utc(quote.at) if quote.at else "")))
    return f"{who}{f' ({notes})' if notes else ''}: {quote.text}"


def _for_administrator(case: PodCase, answer: Answer) -> Iterator[str]:
    """Only where something was out of reach. Its command has none of this user's flags."""
    lacks_more_than_events = case.nodes is None or (case.devices is None and bool(case.requests))
    if answer.questions and lacks_more_than_events:
        yield from answer.questions
        yield Command(shlex.join(["gpuwarden", "explain", f"pod/{case.name}", "-n", case.namespace]))
