"""The fields of each kind that a snapshot keeps. What is not named here does not reach the file.

A check that comes to read another field needs it here, or a snapshot and its cluster will disagree.
"""

import json
from collections.abc import Mapping
from typing import Any

from gpuconfig.cluster_policy import SECTION_OF, ClusterPolicy
from gpuconfig.settings.config import Config
from gpuconfig.writers import WriterTable
from gpulabels import agent, controller, repair, rollout
from gpulabels.keys import NVIDIA_PREFIX
from gpulabels.resources import may_be_gpu_resource
from gpuwarden.objects import kinds
from gpuwarden.objects.alarms import Alarm
from gpuwarden.objects.inventory import uuids_in
from gpuwarden.objects.kinds import Resource
from gpuwarden.sources.find_installation import WITNESSES
from gpuwarden.sources.snapshot.configs import content_of_map, controllers_config
from gpuwarden.sources.snapshot.fields import Keep, entries, message, only, present
from gpuwarden.sources.snapshot.format import FIELD_MANAGERS
from gpuwarden.sources.snapshot.pods import EXPRESSIONS, OWNERS, POD_TEMPLATE, pod_keeper
from gpuwarden.sources.snapshot.variables import OF_THE_PLUGIN, variables
from kubeio.objects import Json, dig, listed, mapping
from webhook.inject.vgpu import extra_variables

_RECORDS = (
    *(agent.FAULTS_ANNOTATION, agent.STUCK_PAUSES_ANNOTATION, agent.BOOT_ANNOTATION),
    *(controller.RECORD_ANNOTATION, controller.WAS_CORDONED_ANNOTATION),
    *(rollout.ROLLOUT_ANNOTATION, rollout.HOLD_ANNOTATION, repair.REPAIR_ANNOTATION),
)
# People write these, and only their presence is read.
_FLAGS = (controller.HANDS_OFF_ANNOTATION, agent.RELEASE_ANNOTATION)
_CONDITIONS = ("Ready", repair.REPAIR_CONDITION, *agent.OWN_CONDITIONS)
_ATTRIBUTES = ("type", "uuid", "parentUUID", "pcieBusID", "resource.kubernetes.io/pciBusID")
_OF_THE_TOOLKIT = (
    *("CONTAINERD_SOCKET", "RUNTIME_SOCKET"),
    *("CONTAINERD_SET_AS_DEFAULT", "NVIDIA_RUNTIME_SET_AS_DEFAULT"),
)

_METADATA = only(
    "name namespace uid creationTimestamp deletionTimestamp",
    labels=entries(lambda key: key == "app" or key.startswith(("app.kubernetes.io/", "gpuwarden.dev/"))),
    ownerReferences=OWNERS,
)
_TAINTS = only("key value effect timeAdded propagation")
_SELECTOR = only(matchLabels=entries(), matchExpressions=EXPRESSIONS)
_CEL = only(cel=only(expression=message))
_CHOICE = only("deviceClassName adminAccess", selectors=_CEL)
_REQUESTS = only(
    devices=only(
        requests=only("deviceClassName adminAccess", selectors=_CEL, exactly=_CHOICE, firstAvailable=_CHOICE)
    )
)
_OF_A_DEVICE = {"attributes": entries(_ATTRIBUTES.__contains__, only("string")), "taints": _TAINTS}
_LABELLED = only(labels=entries())
_OWNER_OF_PODS = only(
    spec=only(
        "replicas",
        selector=_SELECTOR,
        template=only(metadata=only(annotations=controllers_config), spec=POD_TEMPLATE),
    ),
    status=only("availableReplicas"),
)
_NODE_TEMPLATE = only(
    spec=only(
        template=only(
            metadata=_LABELLED,
            spec=only(metadata=_LABELLED, requirements=EXPRESSIONS, taints=_TAINTS, startupTaints=_TAINTS),
        )
    )
)
_BOUNDS = ("min", "default", "defaultRequest", "maxLimitRequestRatio")
_OF_A_WITNESS = only(subjects=only("namespace"), webhooks=only(clientConfig=only(service=only("namespace"))))

# Beside the metadata, which is all that stays of any other kind.
_BODIES: Mapping[Resource, Keep] = {
    kinds.DAEMON_SETS: _OWNER_OF_PODS,
    kinds.DEPLOYMENTS: _OWNER_OF_PODS,
    kinds.EVENTS: only(
        "type reason lastTimestamp eventTime",
        message=message,
        involvedObject=only("kind namespace name"),
        series=only("lastObservedTime"),
    ),
    kinds.LIMIT_RANGES: only(spec=only(limits=only("type", **dict.fromkeys(_BOUNDS, entries())))),
    kinds.BUDGETS: only(spec=only(selector=_SELECTOR), status=only("disruptionsAllowed")),
    kinds.SLICES: only(
        spec=only(
            "driver nodeName",
            pool=only("name generation"),
            devices=only("name", basic=only(**_OF_A_DEVICE), **_OF_A_DEVICE),
        )
    ),
    kinds.CLAIMS: only(
        spec=_REQUESTS, status=only(allocation=only(devices=only(results=only("driver pool adminAccess"))))
    ),
    kinds.CLAIM_TEMPLATES: only(spec=only(spec=_REQUESTS)),
    kinds.DEVICE_CLASSES: only(spec=only(selectors=_CEL)),
    kinds.TAINT_RULES: only(
        spec=only(deviceSelector=only("driver pool device deviceClassName", selectors=_CEL), taint=_TAINTS)
    ),
    kinds.DRIVERS: only(spec=only("default", nodeSelector=entries()), status=only("state")),
    **dict.fromkeys(kinds.TEMPLATES, _NODE_TEMPLATE),
    **dict.fromkeys(WITNESSES, _OF_A_WITNESS),
}


class AllowList:
    def __init__(
        self,
        policy: ClusterPolicy | None,
        of_webhook: Config,
        writers: WriterTable,
        *,
        with_logs: bool = False,
    ) -> None:
        """ClusterPolicy and the webhook's config name a ConfigMap and some variables that the checks read."""
        vgpu_variables = extra_variables(
            of_webhook.injection.vgpu_validator_env, policy.spec if policy else None
        )
        self._keeps: Mapping[Resource, Keep] = {
            **_BODIES,
            kinds.NODES: _node,
            kinds.PODS: pod_keeper(writers, list(vgpu_variables), with_logs=with_logs),
            kinds.CONFIG_MAPS: lambda each: content_of_map(each, policy),
            kinds.POLICIES: _policy_keeper(list(vgpu_variables)),
        }

    def kept(self, resource: Resource, item: Json) -> Json:
        body: Json = self._keeps.get(resource, only())(item)
        return body if "metadata" in body else {"metadata": _METADATA(item.get("metadata")), **body}


def _policy_keeper(vgpu_variables: list[str]) -> Keep:
    def env(*names: str) -> Keep:
        return lambda found: variables(found, names)

    config = only("name default")
    upgrades = only("autoUpgrade maxParallelUpgrades maxUnavailable", waitForCompletion=only("podSelector"))
    sections = {section: only("enabled", config=config) for section, _ in SECTION_OF.values()} | {
        "driver": only(
            "enabled useNvidiaDriverCRD", rdma=only("enabled useHostMofed"), upgradePolicy=upgrades
        ),
        "toolkit": only("enabled", env=env(*_OF_THE_TOOLKIT)),
        "devicePlugin": only("enabled", config=config, env=env(*OF_THE_PLUGIN, "MIG_STRATEGY")),
        "validator": only(cuda=only(env=env("WITH_WORKLOAD")), vgpuManager=only(env=env(*vgpu_variables))),
        "sandboxWorkloads": only("enabled defaultWorkload"),
        "mig": only("strategy"),
        "cdi": only("enabled nriPluginEnabled"),
    }
    conditions = only("type status reason lastTransitionTime", message=message)
    return only(spec=only(**sections), status=only("namespace state", conditions=conditions))


def _node_annotations(found: Any) -> Json:
    kept = {key: text for key, text in mapping(found).items() if key in _RECORDS}
    kept |= {key: "" for key in _FLAGS if key in mapping(found)}
    if uuids := uuids_in(dig(found, agent.INVENTORY_ANNOTATION)):
        inventory = {"version": 1, "gpus": [{"uuid": each} for each in uuids]}
        kept[agent.INVENTORY_ANNOTATION] = json.dumps(inventory)
    return kept


def _node_conditions(found: Any) -> Any:
    read = [each for each in listed(found) if dig(each, "type") in _CONDITIONS or Alarm.of(each)]
    return only("type status reason lastHeartbeatTime lastTransitionTime", message=message)(read)


_NODE = only(
    metadata=only(
        "name uid creationTimestamp deletionTimestamp", labels=entries(), annotations=_node_annotations
    ),
    spec=only("unschedulable", taints=_TAINTS),
    status=only(
        capacity=entries(may_be_gpu_resource),
        allocatable=entries(may_be_gpu_resource),
        conditions=_node_conditions,
        nodeInfo=only("kernelVersion osImage containerRuntimeVersion kubeletVersion bootID"),
        runtimeHandlers=only("name"),
    ),
)
_OWNED_LABELS = entries(lambda key: key.startswith(f"f:{NVIDIA_PREFIX}"), only())
_OWNED = only(
    **{"f:metadata": only(**{"f:labels": _OWNED_LABELS}), "f:spec": only(**{"f:unschedulable": only()})}
)


def _node(node: Json) -> Json:
    kept: Json = _NODE(node)
    managers = [
        each
        for each in only("manager time subresource", fieldsV1=_OWNED)(
            listed(node, "metadata", "managedFields")
        )
        if dig(each, "fieldsV1", "f:metadata", "f:labels") or dig(each, "fieldsV1", "f:spec")
    ]
    kept["metadata"] |= present({FIELD_MANAGERS: managers or None})
    return kept
