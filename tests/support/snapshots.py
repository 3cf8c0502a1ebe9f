"""Puts objects into a real API server, and compares what the commands say of it and of its snapshot."""

import json
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta

import pytest

from dev.operator_objects import define, existing
from dev.processes import wait_until
from gpuwarden.journal.hits import MIDDLE_OWNERS
from gpuwarden.objects.kinds import RESOURCES
from gpuwarden.sources.find_installation import WITNESSES
from tests.support.fleet import gpuwarden

_CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_WITH_STATUS = ("Node", "Pod", "Deployment", "PodDisruptionBudget", "ResourceClaim")


class _Later(datetime):
    """The API server lets nobody backdate an object, and a new one gets grace."""

    moment = None

    @classmethod
    def now(cls, tz=None):
        return cls.moment


@contextmanager
def stopped_clock(hours):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_Later, "moment", datetime.now(UTC) + timedelta(hours=hours))
        for module in ("reader", "snapshot.recording"):
            patch.setattr(f"gpuwarden.sources.{module}.datetime", _Later)
        yield


@contextmanager
def holding(plane, objects):
    with ExitStack() as stack:
        for each in objects:
            path = stack.enter_context(existing(plane, _collection(plane, each), each))
            if each["kind"] in _WITH_STATUS and "status" in each:
                plane.admin.patch(f"{path}/status", {"status": each["status"]})
            if each["kind"] == "Node":  # No node controller is here to remove not-ready.
                plane.admin.patch(path, {"spec": {"taints": each.get("spec", {}).get("taints")}})
        yield


def _collection(plane, item):
    group, _, version = item["apiVersion"].rpartition("/")
    kinds = (*RESOURCES, *MIDDLE_OWNERS.values(), *WITNESSES)
    resource = next(each for each in kinds if (each.group, each.kind) == (group, item["kind"]))
    if namespace := item["metadata"].get("namespace"):
        plane.ensure_account(namespace, item.get("spec", {}).get("serviceAccountName", "default"))
    if plane.admin.find(everywhere := resource.path(version)) is None:
        if namespace:
            _define_namespaced(plane, resource, version)
        else:
            define(plane, everywhere, resource.kind)
    return resource.path(version, namespace)


def _define_namespaced(plane, resource, version):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    served = {"name": version, "served": True, "storage": True, "schema": schema}
    names = {"kind": resource.kind, "plural": resource.plural}
    spec = {"group": resource.group, "scope": "Namespaced", "names": names, "versions": [served]}
    plane.ensure(_CRDS, {"metadata": {"name": f"{resource.plural}.{resource.group}"}, "spec": spec})
    wait_until(lambda: plane.admin.find(resource.path(version)), f"the API server to serve {resource.plural}")


def results(commands, *flags, kubeconfig=None):
    """Each command's exit code and JSON."""
    ran = {each: gpuwarden(*each.split(), "-o", "json", *flags, kubeconfig=kubeconfig) for each in commands}
    return {name: (each.exit_code, json.loads(each.stdout or "null")) for name, each in ran.items()}


def compared(kubeconfig, file, commands, *flags, with_logs=True, hours=2):
    """What the commands say of the cluster, once they have said the same of its snapshot at another time."""
    with stopped_clock(hours):
        live = results(commands, *flags, *["--no-logs"] * (not with_logs), kubeconfig=kubeconfig)
        taken = gpuwarden(
            "snapshot", "--output", file, *flags, *["--logs"] * with_logs, kubeconfig=kubeconfig
        )
    assert taken.exit_code == 0, taken.stderr
    saved = results(commands, "-f", file)
    for command in commands:
        assert saved[command] == live[command], command
    return {command: report for command, (_, report) in live.items()}
