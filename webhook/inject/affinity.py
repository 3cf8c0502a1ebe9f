"""The node affinity by which a new pod prefers the nodes that have not failed.

A required one can end running pods when a kubelet restarts, and misleads Kueue and autoscalers.
"""

from collections.abc import Iterator

from gpulabels.agent import FAILURE_LABEL, HEALTHY_LABEL
from kubeio.objects import Json
from webhook.findings import PatchOperation
from webhook.inject.patches import put, remove
from webhook.inject.pod import Pod

_NODES = "/spec/affinity/nodeAffinity"
_REQUIRED = f"{_NODES}/requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_NOT_FAILED = {"key": HEALTHY_LABEL, "operator": "NotIn", "values": ["false"]}
_PREFERENCE = [{"weight": 100, "preference": {"matchExpressions": [_NOT_FAILED]}}]
_KUEUE_GROUP = "kueue.x-k8s.io/pod-group-"


def prefer_sound_nodes(pod: Pod) -> Iterator[PatchOperation]:
    # Kueue tells the roles in a pod group apart by affinity, so a replacement must not differ in it.
    if pod.spec.node_name or any(key.startswith(_KUEUE_GROUP) for key in (*pod.labels, *pod.annotations)):
        return
    if (affinity := pod.spec.affinity) is None:
        yield put("/spec/affinity", {"nodeAffinity": {_PREFERRED: _PREFERENCE}})
    elif affinity.node_affinity is None:
        yield put(_NODES, {_PREFERRED: _PREFERENCE})
    # The scheduler scales preferences against one another, so ours would drown the pod's own.
    elif not affinity.node_affinity.preferred_during_scheduling_ignored_during_execution:
        yield put(f"{_NODES}/{_PREFERRED}", _PREFERENCE)


def without_our_requirement(pod: Pod) -> Iterator[PatchOperation]:
    """A copy of a pod that 0.1.0 injected, as from a backup, brings a required affinity of ours along."""
    nodes = pod.spec.affinity and pod.spec.affinity.node_affinity
    required = nodes and nodes.required_during_scheduling_ignored_during_execution
    terms = required.node_selector_terms if required else ()
    # Without our expression such a term would be empty, and so match no node where it matched them all.
    if any(
        each.match_expressions and not each.match_fields and all(map(_is_ours, each.match_expressions))
        for each in terms
    ):
        yield remove(_REQUIRED)
        return
    for number, term in enumerate(terms):
        for index, expression in reversed(list(enumerate(term.match_expressions))):
            if _is_ours(expression):
                yield remove(f"{_REQUIRED}/nodeSelectorTerms/{number}/matchExpressions/{index}")


def _is_ours(expression: Json) -> bool:
    return expression == _NOT_FAILED or (expression.get("key"), expression.get("operator")) == (
        FAILURE_LABEL,
        "NotIn",
    )
