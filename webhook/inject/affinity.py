"""The node affinity that keeps a new pod off the nodes that have failed.

A kubelet that restarts ends each running pod whose required affinity no longer matches its node. So the
affinity names only the ids of failures that exist already. No later failure has one of those ids, and a pod
that has been placed matches its node for good.
"""

from collections.abc import Iterator, Sequence

from gpulabels.agent import FAILURE_LABEL, HEALTHY_LABEL
from kubeio.objects import Json
from webhook.findings import PatchOperation
from webhook.inject.patches import append, put, remove
from webhook.inject.pod import Pod, Term

MOST_FAILURES = 200
# Each term repeats the ids, and the pod must still fit in etcd.
_MOST_IN_ALL_TERMS = 4000

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_SELECTOR = f"/spec/affinity/nodeAffinity/{_REQUIRED}"
# What release 0.1.0 injected. It stops matching when the pod's own node fails.
_NOT_UNHEALTHY = {"key": HEALTHY_LABEL, "operator": "NotIn", "values": ["false"]}
_KUEUE_GROUP = "kueue.x-k8s.io/pod-group-"


def avoid_failures(pod: Pod, ids: Sequence[str], *, is_copy: bool) -> Iterator[PatchOperation]:
    """A copy of an injected pod brings our earlier expressions along, and this one takes their place."""
    affinity = pod.spec.affinity
    nodes = affinity and affinity.node_affinity
    required = nodes and nodes.required_during_scheduling_ignored_during_execution
    terms = required.node_selector_terms if required else ()
    room = min(MOST_FAILURES, _MOST_IN_ALL_TERMS // max(len(terms), 1))
    values = list(ids[:room]) if _may_be_steered(pod) else []
    wanted = [{"key": FAILURE_LABEL, "operator": "NotIn", "values": values}] if values else []
    selector = {"nodeSelectorTerms": [{"matchExpressions": wanted}]}

    if is_copy and any(map(_is_only_ours, terms)):
        # Without our expression that term would be empty, and so match no node where it matched them all.
        if not wanted:
            yield remove(_SELECTOR)
        elif terms != (Term(tuple(wanted)),):
            yield put(_SELECTOR, selector)
    elif required is not None:
        for index, term in enumerate(terms):
            yield from _amend(f"{_SELECTOR}/nodeSelectorTerms/{index}", term, wanted, is_copy)
    elif wanted and affinity is None:
        yield put("/spec/affinity", {"nodeAffinity": {_REQUIRED: selector}})
    elif wanted and nodes is None:
        yield put("/spec/affinity/nodeAffinity", {_REQUIRED: selector})
    elif wanted:
        yield put(_SELECTOR, selector)


def _may_be_steered(pod: Pod) -> bool:
    """Kueue tells the roles in a pod group apart by affinity, so a replacement must not differ in it."""
    is_in_group = any(key.startswith(_KUEUE_GROUP) for key in (*pod.labels, *pod.annotations))
    return not (pod.spec.node_name or is_in_group)


def _is_ours(expression: Json) -> bool:
    avoids_ids = (expression.get("key"), expression.get("operator")) == (FAILURE_LABEL, "NotIn")
    return avoids_ids or expression == _NOT_UNHEALTHY


def _is_only_ours(term: Term) -> bool:
    return (
        bool(term.match_expressions) and not term.match_fields and all(map(_is_ours, term.match_expressions))
    )


def _amend(path: str, term: Term, wanted: list[Json], is_copy: bool) -> Iterator[PatchOperation]:
    present = term.match_expressions
    if not (present or term.match_fields):
        return  # An empty term matches no node. With our expression it would match nearly all.
    for index, expression in reversed(list(enumerate(present))):
        if is_copy and _is_ours(expression) and expression not in wanted:
            yield remove(f"{path}/matchExpressions/{index}")
    yield from append(f"{path}/matchExpressions", present, [each for each in wanted if each not in present])
