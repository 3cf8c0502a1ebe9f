"""A stand-in for the kubelet's pod-resources API: Google's gRPC server, and bytes spelled out here."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, *parts):
    content = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
    return varint(number << 3 | 2) + varint(len(content)) + content


def plugin_devices(resource, *ids):
    topology = field(3, field(1, b"\x08\x01"))
    return field(2, field(1, resource), *(field(2, each) for each in ids), topology)


def claimed_device(driver, name):
    return field(5, field(2, "claim"), field(4, field(2, driver), field(3, "pool"), field(4, name)))


def listed_pod(namespace, name, *containers):
    """Each container is its devices, joined."""
    return field(
        1, field(1, name), field(2, namespace), *(field(3, field(1, "c"), each) for each in containers)
    )


@contextmanager
def kubelet(socket_path, answer):
    """`answer(context)` gives the pods of each call to List, joined."""
    method = grpc.unary_unary_rpc_method_handler(lambda _request, context: answer(context))
    service = grpc.method_handlers_generic_handler("v1.PodResourcesLister", {"List": method})
    server = grpc.server(ThreadPoolExecutor(4), [service])
    server.add_insecure_port(f"unix:{socket_path}")
    server.start()
    try:
        yield
    finally:
        server.stop(0).wait()
