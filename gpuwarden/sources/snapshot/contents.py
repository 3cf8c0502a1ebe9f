"""Says what a snapshot holds, for whoever is about to share it."""

from collections import defaultdict
from collections.abc import Iterator

from gpuwarden.sources.snapshot.format import Snapshot
from kubeio.objects import dig

_OF_OBJECTS = (
    "Of each object, its name and namespace, and the other fields that the checks read.",
    "All labels of nodes and pods, and the names of the pods' containers, owners and service accounts.",
    "Each node's taints, system versions and GPU UUIDs, and our records on it, with a failed GPU's serial.",
    "The settings of the GPU Operator, the device plugin, MIG and gpuwarden that the checks read.",
    "Messages from conditions, from Warning Events, and from the status of a failing pod of the GPU stack. "
    "Passwords and tokens in them are masked, as far as they can be recognised.",
    "No Secret, and no annotation, variable, argument or ConfigMap content that the checks do not read.",
)


def contents_of(snapshot: Snapshot, unexplained: int) -> Iterator[str]:
    """`unexplained` is the number of nodes for which nothing was read beyond what the whole fleet needs."""
    found: dict[str, set[tuple[object, object]]] = defaultdict(set)
    for saved in snapshot.lists:
        for item in saved.items:
            found[saved.query.resource].add(
                (dig(item, "metadata", "namespace"), dig(item, "metadata", "name"))
            )
    counts = ", ".join(f"{resource}: {len(names):,}" for resource, names in sorted(found.items()))
    yield f"These objects: {counts}." if counts else "No objects."
    yield from _OF_OBJECTS
    if any("data" in each and "content" in each["data"] for it in snapshot.lists for each in it.items):
        yield "The controller's record of failures, with GPU serial numbers and the nodes' provider IDs."
    if snapshot.logs is None:
        yield "No logs. --logs adds one masked line for each failing container of the GPU stack."
    else:
        yield f"Lines from the logs of the GPU stack, masked: {sum(bool(it.line) for it in snapshot.logs):,}."
        yield "The end of such a log, masked, where the kubelet has put it into the container's status."
    failed = {each.query.resource for each in snapshot.lists if each.failure}
    failed |= {"logs" for each in snapshot.logs or () if each.failure}
    if failed:
        yield f"The errors from reading {', '.join(sorted(failed))}. They may name your account or server."
    if unexplained:
        yield f"Of {unexplained:,} nodes, only what the whole fleet needs. `explain` says if it misses more."
