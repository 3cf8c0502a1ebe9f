"""Whether a node's resources show the MIG layout that its label names."""

import re
from collections.abc import Mapping

from gpuconfig.cluster_policy import may_run
from gpuconfig.mig_layouts import profiles_of
from gpulabels import keys
from gpulabels.keys import number_in
from gpulabels.mig import as_published, published_profiles
from gpulabels.resources import MIG_PREFIX, SHARED_SUFFIX, WHOLE_GPU
from gpulabels.settings import MIG_DISABLED
from gpuwarden.fleet.node_facts import NodeFacts
from gpuwarden.objects.node import Node
from kubeio.logs import shorten

_ALL_OF_ONE_PROFILE = re.compile(r"all-(\dg\.\d+gb)")


def offered_instead(view: NodeFacts) -> str:
    """What the operator's plugin offers in place of the layout's instances. Empty if they agree, or might."""
    labels, resources = view.labels, view.supply.resources
    wanted = _wanted_profiles(view)
    if not wanted or not resources or not may_run("device-plugin", labels, view.policy):
        return ""
    strategy = view.cluster.catalog.mig_strategy(labels) or labels.get(keys.MIG_STRATEGY, "")
    names = {name.removesuffix(SHARED_SUFFIX) for name in resources}
    offered = {name.removeprefix(MIG_PREFIX) for name in names if name.startswith(MIG_PREFIX)}
    if not offered and WHOLE_GPU in names and strategy != "mixed":
        # Under `single` instances are offered as whole GPUs, and only GFD's labels tell the two apart.
        offered = published_profiles(labels) if "-MIG-" in labels.get(keys.GPU_PRODUCT, "") else set()
        if strategy != "single" or (not offered and not _are_whole(resources, view.node)):
            return ""
    if offered in wanted:
        return _other_numbers(view) if strategy == "mixed" else ""
    return f"instances of {shorten(', '.join(sorted(offered)))}" if offered else "whole GPUs"


def _other_numbers(view: NodeFacts) -> str:
    """Where the profiles are right. Only a layout that treats every GPU of any model alike can be counted."""
    entries = [entry for variant in view.layouts for entry in variant]
    if len(entries) != 1 or entries[0].indexes is not None or entries[0].models or not entries[0].profiles:
        return ""
    if any(name.removesuffix(SHARED_SUFFIX) == WHOLE_GPU for name in view.supply.resources or ()):
        return "whole GPUs beside its instances"
    for profile, each in entries[0].profiles.items():
        name = MIG_PREFIX + as_published(profile)
        made, wanted = number_in(view.labels, f"{name}.count"), each * number_in(view.labels, keys.GPU_COUNT)
        if made and wanted and made != wanted:
            return f"{made} instances of {shorten(profile)} in place of {wanted}"
    return ""


def _are_whole(resources: Mapping[str, int], node: Node) -> bool:
    """The labels may lag behind the resources, so their number must agree too."""
    gpus, replicas = (number_in(node.labels, key) for key in (keys.GPU_COUNT, keys.GPU_REPLICAS))
    return keys.GPU_PRODUCT in node.labels and sum(resources.values()) in (gpus, gpus * replicas)


def _wanted_profiles(view: NodeFacts) -> list[set[str]]:
    """One set for each variant of the layout. Empty if the layout is not known."""
    name = view.labels.get(keys.MIG_CONFIG, "")
    if variants := view.layouts:
        return [set(map(as_published, profiles_of(each))) for each in variants]
    if name == MIG_DISABLED:
        return [set()]
    is_listed = view.cluster.catalog.names(keys.MIG_CONFIG, view.name).names is not None
    return [{match[1]}] if not is_listed and (match := _ALL_OF_ONE_PROFILE.fullmatch(name)) else []
