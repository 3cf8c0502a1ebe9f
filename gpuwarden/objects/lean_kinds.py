"""The kinds of which a fleet has thousands, without a node's images and the others' `managedFields`."""

from typing import Any, TypedDict

from gpuwarden.objects.kinds import CONFIG_MAPS, NODES, PODS
from kubeio.lean import LeanDecoder


class _NodeStatusFields(TypedDict, total=False):
    capacity: Any
    allocatable: Any
    conditions: Any
    nodeInfo: Any
    runtimeHandlers: Any


class _NodeFields(TypedDict, total=False):
    metadata: Any
    spec: Any
    status: _NodeStatusFields


class _MetadataFields(TypedDict, total=False):
    name: Any
    generateName: Any
    namespace: Any
    uid: Any
    resourceVersion: Any
    creationTimestamp: Any
    deletionTimestamp: Any
    deletionGracePeriodSeconds: Any
    labels: Any
    annotations: Any
    ownerReferences: Any
    finalizers: Any


class _PodFields(TypedDict, total=False):
    metadata: _MetadataFields
    spec: Any
    status: Any


class _ConfigMapFields(TypedDict, total=False):
    metadata: _MetadataFields
    data: Any
    binaryData: Any


LEAN_DECODERS = {
    NODES: LeanDecoder(_NodeFields),
    PODS: LeanDecoder(_PodFields),
    CONFIG_MAPS: LeanDecoder(_ConfigMapFields),
}
