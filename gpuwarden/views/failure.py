"""How `explain` opens on a failed node: the fault, and the pods that it has hit."""

from collections.abc import Iterator
from datetime import datetime

from gpulabels.agent import FAILURE_LABEL, HEALTHY_CONDITION
from gpuwarden.fleet.clock import in_utc
from gpuwarden.journal.episodes import Hit, Stake
from gpuwarden.journal.hits import Impact, Span
from gpuwarden.journal.shelves import EARLIEST, LATEST
from gpuwarden.objects.agent_record import faults_on
from gpuwarden.objects.node import Node
from gpuwarden.views.episodes import hit_json
from gpuwarden.views.terminal import counted
from gpuwarden.views.times import stamp
from kubeio.logs import named, shorten
from kubeio.objects import Json

_STAKES = {
    Stake.HOLDS: "has a failed GPU",
    Stake.MAY_HOLD: "has GPUs here, and which of them is not known",
    Stake.WAITS: "waits in preflight",
}
_MOST_LINES = 4


def failure_json(node: Node, impact: Impact | None) -> Json | None:
    if not node.has_failed:
        return None
    pods = impact.pods if impact else ()
    return {
        "id": node.all_labels.get(FAILURE_LABEL),
        "reason": node.conditions[HEALTHY_CONDITION].reason or None,
        "since": stamp(_since(node)),
        "fault": list(_fault(node)),
        "podsHit": impact
        and [
            hit_json(hit)
            | {"otherNodes": span and span.nodes, "otherGpus": span and span.gpus, "told": _told(hit, span)}
            for hit, span in pods
        ],
        "morePods": impact.more if impact else 0,
    }


def pod_lines(failure: Json) -> list[str]:
    if failure["podsHit"] is None:
        return ["not known, as the node's pods were not read"]
    more = [f"and {failure['morePods']} more"] * bool(failure["morePods"])
    return [*(each["told"] for each in failure["podsHit"]), *more] or ["none"]


def _since(node: Node) -> datetime | None:
    times = (each.since for each in faults_on(node) if each.since.tzinfo and EARLIEST <= each.since <= LATEST)
    return min(times, default=node.conditions[HEALTHY_CONDITION].since)


def _fault(node: Node) -> Iterator[str]:
    health, faults = node.conditions[HEALTHY_CONDITION], faults_on(node)
    yield health.message
    since = _since(node)
    facts = {
        "since": since and in_utc(since),
        "remedy:": ", ".join(dict.fromkeys(each.remedy for each in faults)),
        "serial": named(list(dict.fromkeys(shorten(each.serial) for each in faults if each.serial))),
    }
    if told := "; ".join(f"{title} {value}" for title, value in facts.items() if value):
        yield told
    yield from [f"kernel log: {shorten(each.line, 300)}" for each in faults if each.line][:_MOST_LINES]


def _told(hit: Hit, span: Span | None) -> str:
    told = f"{hit.namespace}/{hit.pod} {_STAKES[hit.stake]}"
    if not hit.owner:
        return f"{told}. It has no owner."
    if span and span.nodes:
        gpus = f" and {counted(span.gpus, 'more GPU')}" if span.gpus else ""
        return f"{told}. Its {hit.owner} spans {counted(span.nodes, 'more node')}{gpus}."
    return f"{told}. Its {hit.owner} runs on no other node." if span else f"{told}. It is of the {hit.owner}."
