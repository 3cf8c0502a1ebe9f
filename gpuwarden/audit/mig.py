"""MIG layouts that a node's label names, and that its resources do not show."""

import re
from collections.abc import Iterator, Mapping

from gpuconfig.cluster_policy import may_run
from gpuconfig.mig_layouts import profiles_of
from gpuconfig.rules import AuditRule
from gpulabels import keys
from gpulabels.keys import number_in
from gpulabels.managers import SUCCESS
from gpulabels.mig import as_published, published_profiles
from gpulabels.resources import MIG_PREFIX, SHARED_SUFFIX, WHOLE_GPU
from gpulabels.settings import MIG_DISABLED
from gpuwarden.audit.finding import Problem, problem
from gpuwarden.fleet.fleet import Fleet
from gpuwarden.fleet.node_state import is_upgrading
from gpuwarden.fleet.operand_chain import Chain
from gpuwarden.objects.node import Node
from kubeio.logs import shorten, shown

_ALL_OF_ONE_PROFILE = re.compile(r"all-(\dg\.\d+gb)")


def layouts_in_effect(fleet: Fleet) -> Iterator[Problem]:
    for node in fleet.nodes:
        name, state = node.labels.get(keys.MIG_CONFIG), node.labels.get(keys.MIG_CONFIG_STATE) or None
        is_settling = fleet.chains.get(node.name, Chain()).may_offer_soon or fleet.clock.is_recent(
            node.started
        )
        is_excused = is_settling or node.is_cordoned or is_upgrading(node) or fleet.managers_at_work(node)
        # Where no manager runs, `config-unread` says so.
        if (
            state not in (None, SUCCESS)
            or is_excused
            or not may_run("mig-manager", node.labels, fleet.catalog.policy)
        ):
            continue
        if instead := offered_instead(node, fleet):
            progress = f'its state is "{SUCCESS}", but' if state else "that layout is not applied:"
            message = f"{keys.MIG_CONFIG} is {shown(name)}, and {progress} the node offers {instead}"
            yield problem(AuditRule.CONFIG_NOT_APPLIED, node.name, message, _look_at_manager(node, fleet))


def offered_instead(node: Node, fleet: Fleet) -> str:
    """What the operator's plugin offers in place of the layout's instances. Empty if they agree, or might."""
    labels, resources = node.labels, fleet.supplies[node.name].resources
    wanted = _wanted_profiles(node, fleet)
    if not wanted or not resources or not may_run("device-plugin", labels, fleet.catalog.policy):
        return ""
    strategy = fleet.catalog.mig_strategy(labels) or labels.get(keys.MIG_STRATEGY, "")
    names = {name.removesuffix(SHARED_SUFFIX) for name in resources}
    offered = {name.removeprefix(MIG_PREFIX) for name in names if name.startswith(MIG_PREFIX)}
    if not offered and WHOLE_GPU in names and strategy != "mixed":
        # Under `single` instances are offered as whole GPUs, and only GFD's labels tell the two apart.
        offered = published_profiles(labels) if "-MIG-" in labels.get(keys.GPU_PRODUCT, "") else set()
        if strategy != "single" or (not offered and not _are_whole(resources, node)):
            return ""
    if offered in wanted:
        return _other_numbers(node, fleet) if strategy == "mixed" else ""
    return f"instances of {shorten(', '.join(sorted(offered)))}" if offered else "whole GPUs"


def _other_numbers(node: Node, fleet: Fleet) -> str:
    """Where the profiles are right. Only a layout that treats every GPU of any model alike can be counted."""
    entries = [entry for variant in fleet.layouts_of(node) for entry in variant]
    if len(entries) != 1 or entries[0].indexes is not None or entries[0].models or not entries[0].profiles:
        return ""
    if any(
        name.removesuffix(SHARED_SUFFIX) == WHOLE_GPU for name in fleet.supplies[node.name].resources or ()
    ):
        return "whole GPUs beside its instances"
    for profile, each in entries[0].profiles.items():
        name = MIG_PREFIX + as_published(profile)
        made, wanted = number_in(node.labels, f"{name}.count"), each * number_in(node.labels, keys.GPU_COUNT)
        if made and wanted and made != wanted:
            return f"{made} instances of {shorten(profile)} in place of {wanted}"
    return ""


def _are_whole(resources: Mapping[str, int], node: Node) -> bool:
    """The labels may lag behind the resources, so their number must agree too."""
    gpus, replicas = (number_in(node.labels, key) for key in (keys.GPU_COUNT, keys.GPU_REPLICAS))
    return keys.GPU_PRODUCT in node.labels and sum(resources.values()) in (gpus, gpus * replicas)


def _wanted_profiles(node: Node, fleet: Fleet) -> list[set[str]]:
    """One set for each variant of the layout. Empty if the layout is not known."""
    name = node.labels.get(keys.MIG_CONFIG, "")
    if variants := fleet.layouts_of(node):
        return [set(map(as_published, profiles_of(each))) for each in variants]
    if name == MIG_DISABLED:
        return [set()]
    is_listed = fleet.catalog.names(keys.MIG_CONFIG, node.name).names is not None
    return [{match[1]}] if not is_listed and (match := _ALL_OF_ONE_PROFILE.fullmatch(name)) else []


def _look_at_manager(node: Node, fleet: Fleet) -> str:
    pods = (fleet.operand_pods[0] or {}).get(node.name, ())
    if pod := next((each for each in pods if each.operand == "mig-manager"), None):
        return fleet.cures.kubectl("logs", "-n", fleet.cures.namespace, pod.name)
    selector = f"--field-selector=spec.nodeName={node.name},spec.serviceAccountName=nvidia-mig-manager"
    return fleet.cures.kubectl("get", "pods", "-n", fleet.cures.namespace, selector)
