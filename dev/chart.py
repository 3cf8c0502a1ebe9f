"""Renders the chart, and registers its admission objects with only the address and CA changed."""

import base64
import json
import subprocess
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import yaml

from dev.control_plane import ControlPlane
from dev.processes import wait_until
from dev.tools import ROOT, tool
from kubeio.errors import ApiError
from kubeio.objects import Json

CHART = ROOT / "charts" / "gpuwarden"
# The first of helm's flags, so that later values override it.
WITH_IMAGE = f"--values={ROOT / 'dev' / 'chart-values.yaml'}"
ADMISSION = "/apis/admissionregistration.k8s.io/v1"
WEBHOOKS = ("MutatingWebhookConfiguration", "ValidatingWebhookConfiguration")
POLICIES = ("ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding")
# These need a control plane with MUTATING_POLICY_FLAGS.
REPAIR_POLICY = ("MutatingAdmissionPolicy", "MutatingAdmissionPolicyBinding")
WITH_REPAIR_POLICY: Json = {"repairPolicy": {"enabled": True}}

# For tests of behaviour: a busy machine must not let a write through unjudged.
PATIENT: Json = {
    "nodeWebhooks": {"failurePolicy": "Fail", "timeoutSeconds": 30},
    "podWebhooks": {"failurePolicy": "Fail", "timeoutSeconds": 30},
}


def render(
    values: Json | None = None,
    *,
    release: str = "gpuwarden",
    namespace: str = "gpuwarden",
    api_versions: Sequence[str] = (),
) -> list[Json]:
    command = [str(tool("helm")), "template", release, str(CHART), "--namespace", namespace]
    command += [WITH_IMAGE, "--values=-", *(f"--api-versions={each}" for each in api_versions)]
    done = subprocess.run(command, input=json.dumps(values or {}), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return [document for document in yaml.load_all(done.stdout, yaml.CSafeLoader) if document]


def installed_objects(values: Json | None = None) -> list[Json]:
    """Without those of `helm test`."""
    return [each for each in render(values) if "helm.sh/hook" not in each["metadata"].get("annotations", {})]


def collection(kind: str) -> str:
    group = f"{ADMISSION}beta1" if kind in REPAIR_POLICY else ADMISSION
    return f"{group}/{kind.lower()}s".replace("policys", "policies")


def admission_objects(
    plane: ControlPlane, url: str, values: Json | None = None, kinds: Collection[str] = WEBHOOKS
) -> list[Json]:
    objects = [each for each in installed_objects(values) if each["kind"] in kinds]
    bundle = base64.b64encode(plane.pki.ca.read_bytes()).decode()
    for each in objects:
        for hook in each.get("webhooks", ()):
            hook["clientConfig"] = {"url": url + hook["clientConfig"]["service"]["path"], "caBundle": bundle}
    return objects


@contextmanager
def registered(plane: ControlPlane, objects: Sequence[Json]) -> Iterator[None]:
    """The API server acts on these admission objects from the block's first line to its last."""
    kinds = {each["kind"] for each in objects}
    with ExitStack() as cleanup:
        cleanup.callback(settle, plane, kinds)
        cleanup.enter_context(_created(plane, objects))
        settle(plane, kinds)
        yield


def settle(plane: ControlPlane, kinds: Collection[str] = WEBHOOKS) -> None:
    """Waits until the API server has loaded every earlier change to objects of these kinds.

    It loads them in order, so it is enough to see a later object take effect: a marker that refuses one
    dry run.
    """
    for kind in (*WEBHOOKS, POLICIES[0], REPAIR_POLICY[0]):
        if kind in kinds:
            name = f"marker-{uuid.uuid4().hex}"
            with _created(plane, _marker(kind, name)):
                wait_until(partial(_is_refused, plane, name), f"the API server to load each {kind}")


@contextmanager
def _created(plane: ControlPlane, objects: Sequence[Json]) -> Iterator[None]:
    with ExitStack() as cleanup:
        for each in objects:
            plane.admin.create(collection(each["kind"]), each)
            cleanup.callback(plane.admin.delete, f"{collection(each['kind'])}/{each['metadata']['name']}")
        yield


def _marker(kind: str, name: str) -> list[Json]:
    metadata = {"name": name}
    selector = {"matchLabels": {"marker": name}}
    rules = [
        {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["configmaps"]}
    ]
    if kind in POLICIES:
        match = {"objectSelector": selector, "resourceRules": rules}
        policy = {"matchConstraints": match, "validations": [{"expression": "false"}]}
        binding = {"policyName": name, "validationActions": ["Deny"]}
        return [
            {"kind": POLICIES[0], "metadata": metadata, "spec": policy},
            {"kind": POLICIES[1], "metadata": metadata, "spec": binding},
        ]
    if kind in REPAIR_POLICY:
        # A key that is not valid, so the API server refuses the result.
        patch = "[JSONPatch{op: 'add', path: '/metadata/labels/!', value: ''}]"
        mutating = {
            "matchConstraints": {"objectSelector": selector, "resourceRules": rules},
            "reinvocationPolicy": "Never",
            "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": patch}}],
        }
        return [
            {"kind": REPAIR_POLICY[0], "metadata": metadata, "spec": mutating},
            {"kind": REPAIR_POLICY[1], "metadata": metadata, "spec": {"policyName": name}},
        ]
    hook = {
        "name": "marker.gpuwarden.dev",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "rules": rules,
        "objectSelector": selector,
        # The condition cannot be evaluated, which refuses the request before any call is made.
        "matchConditions": [{"name": "refuse", "expression": "object.noSuchField == 1"}],
        "clientConfig": {"service": {"namespace": "default", "name": name}},
    }
    return [{"kind": kind, "metadata": metadata, "webhooks": [hook]}]


def _is_refused(plane: ControlPlane, name: str) -> bool:
    probe = {"metadata": {"name": name, "labels": {"marker": name}}}
    try:
        plane.admin.create("/api/v1/namespaces/default/configmaps", probe, {"dryRun": "All"})
    except ApiError as error:
        return error.status != 503  # It has only just started, and cannot run a mutating policy yet.
    return False
