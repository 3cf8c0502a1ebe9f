"""A client of the kubelet's pod-resources API. It costs 5 MiB, so only a failed node imports it."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from grpclib.client import Channel, UnaryUnaryMethod
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError

from nodeagent.monitor.devices import Device

# The fields that we read, of k8s.io/kubelet/pkg/apis/podresources/v1. A type in a list is repeated.
_MESSAGES: Mapping[str, Mapping[str, tuple[int, str | list[str]]]] = {
    "Request": {},
    "Response": {"pods": (1, ["Pod"])},
    "Pod": {"name": (1, "string"), "namespace": (2, "string"), "containers": (3, ["Container"])},
    "Container": {"devices": (2, ["Devices"]), "claims": (5, ["Claim"])},
    "Devices": {"resource": (1, "string"), "ids": (2, ["string"])},
    "Claim": {"devices": (4, ["ClaimedDevice"])},
    "ClaimedDevice": {"driver": (2, "string"), "name": (4, "string")},
}


def _message_classes(*names: str) -> list[Any]:
    file = descriptor_pb2.FileDescriptorProto(name="pod-resources", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, kind) in fields.items():
            field = message.field.add(name=name, number=number, label="LABEL_OPTIONAL")
            if isinstance(kind, list):
                field.label, (kind,) = field.LABEL_REPEATED, kind
            if kind == "string":
                field.type = field.TYPE_STRING
            else:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names]


_Request, _Response = _message_classes("Request", "Response")


async def list_devices(socket_path: str) -> Mapping[tuple[str, str], Sequence[Device]]:
    """By namespace and name. It calls List, as Get is off by default before Kubernetes 1.34."""
    try:
        async with Channel(path=socket_path) as channel:
            response = await UnaryUnaryMethod(channel, "/v1.PodResourcesLister/List", _Request, _Response)(
                _Request()
            )
    except (GRPCError, ProtocolError, StreamTerminatedError, DecodeError, AssertionError) as error:
        raise ConnectionError(repr(error)) from error  # grpclib asserts that a message came, and came whole.
    pods: dict[tuple[str, str], list[Device]] = {}
    for pod in response.pods:
        devices = pods.setdefault((pod.namespace, pod.name), [])  # A pod may be listed beside its namesake.
        for container in pod.containers:
            devices += [Device(each.resource, name) for each in container.devices for name in each.ids]
            devices += [
                Device(each.driver, each.name) for claim in container.claims for each in claim.devices
            ]
    return pods
