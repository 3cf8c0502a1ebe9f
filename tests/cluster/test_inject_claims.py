"""Pods that claim GPUs through DRA, with the chart's rights, the real API server and the real scheduler."""

import socket
import uuid
from base64 import b64decode

import pytest

from dev.operand_pods import claiming_pod, device_class, gpu_pod, pod_review, resource_claim
from dev.webhook import Webhook, guarded
from tests.support.charts import webhooks_rights
from tests.support.pod_admission import admit, changed, opted_in, reviews
from tests.support.scheduler import placed, running, schedulable_node

DRA = "/apis/resource.k8s.io/v1"
PATIENT = {"rereadSeconds": 20}
CLASSES = {
    "gpu.nvidia.com": "device.driver == 'gpu.nvidia.com'",
    "hopper": 'device.attributes["gpu.nvidia.com"].architecture == "Hopper"',
    "nic": "device.driver == 'dra.net'",
    "anything": None,
}


@pytest.fixture(scope="module")
def plane(own_plane):
    if not own_plane.admin.find(DRA):
        pytest.skip("this Kubernetes has no DRA")
    for name, selector in CLASSES.items():
        own_plane.admin.create(f"{DRA}/deviceclasses", device_class(name, selector))
    return own_plane


@pytest.fixture(scope="module")
def webhook(plane):
    kinds = ["MutatingWebhookConfiguration"]
    with guarded(plane, PATIENT, kinds=kinds, kubeconfig=webhooks_rights(plane)) as server:
        yield server


@pytest.fixture(scope="module")
def team(plane, webhook):
    return opted_in(plane)


def pod_with(plane, where, kind, request):
    name = f"claim-{uuid.uuid4().hex[:8]}"
    plane.admin.create(f"{DRA}/namespaces/{where}/{kind.lower()}s", resource_claim(kind, name, request))
    return claiming_pod(kind, name)


def exactly(name, **more):
    return {"exactly": {"deviceClassName": name, **more}}


def first_of(*names):
    return {"firstAvailable": [{"name": f"r{n}", "deviceClassName": name} for n, name in enumerate(names)]}


@pytest.mark.parametrize("kind", ["ResourceClaim", "ResourceClaimTemplate"])
@pytest.mark.parametrize(
    ("asked", "is_gpu"),
    [
        (exactly("gpu.nvidia.com"), True),
        (exactly("mig.nvidia.com"), True),
        (exactly("vfio.gpu.nvidia.com"), True),
        (exactly("hopper"), True),
        (exactly("anything", selectors=[{"cel": {"expression": 'device.driver=="gpu.nvidia.com"'}}]), True),
        (first_of("nic", "missing", "mig.nvidia.com"), True),
        (exactly("nic"), False),
    ],
)
def test_a_claim_is_followed_to_its_class(plane, team, kind, asked, is_gpu):
    admitted = admit(plane, team, pod_with(plane, team, kind, asked))
    assert (admitted.injections, admitted.warnings) == (["inject-preflight"] if is_gpu else [], [])


@pytest.mark.parametrize(
    ("name", "is_gpu"), [("gpu.nvidia.com", True), ("mig.nvidia.com", True), ("hopper", True), ("nic", False)]
)
def test_a_class_as_an_extended_resource_is_never_copied(plane, team, name, is_gpu):
    pod = gpu_pod({"limits": {f"deviceclass.resource.kubernetes.io/{name}": "1"}})
    checks = admit(plane, team, pod).spec.get("initContainers", [])
    assert [each["resources"] for each in checks] == ([{}] if is_gpu else [])


def test_a_pod_with_admin_access_may_reach_a_failed_gpu(plane, webhook):
    where = opted_in(plane, {"resource.kubernetes.io/admin-access": "true"})
    pod = pod_with(plane, where, "ResourceClaimTemplate", exactly("gpu.nvidia.com", adminAccess=True))
    before = reviews(webhook)
    assert changed(plane, where, pod) == set()
    assert reviews(webhook) - before == 1


def test_what_cannot_be_resolved_is_skipped_with_a_warning(plane, team):
    causes = {
        'the ResourceClaimTemplate "later" does not exist yet': claiming_pod(
            "ResourceClaimTemplate", "later"
        ),
        'the DeviceClass "missing" does not exist yet': pod_with(
            plane, team, "ResourceClaim", exactly("missing")
        ),
        'the DeviceClass "anything" selects no driver by name': pod_with(
            plane, team, "ResourceClaim", exactly("anything")
        ),
    }
    for cause, pod in causes.items():
        admitted = admit(plane, team, pod)
        assert "initContainers" not in admitted.spec
        assert f"skipped: cannot tell whether the pod claims a GPU: {cause}" in admitted.warnings[0]


def test_a_claim_is_read_only_in_the_pods_own_namespace(plane, webhook, team):
    other = opted_in(plane)
    pod = pod_with(plane, other, "ResourceClaim", exactly("gpu.nvidia.com"))
    assert "does not exist yet" in admit(plane, team, pod).warnings[0]
    (claim,) = pod["spec"]["resourceClaims"]
    claim["resourceClaimName"] = f"../../{other}/resourceclaims/{claim['resourceClaimName']}"
    response = webhook.post("/mutate/pods", pod_review(pod, team)).json()["response"]
    assert "patch" not in response and "has no valid name" in response["warnings"][0]


def answer(plane, kubeconfig, config, pod):
    with Webhook(plane.folder, plane.pki, config, kubeconfig=kubeconfig) as server:
        return server.post("/mutate/pods", pod_review(pod, "team")).json()["response"]


def test_without_the_right_it_says_so(plane):
    kubeconfig = plane.service_account("blind", "blind", [])
    response = answer(plane, kubeconfig, PATIENT, claiming_pod("ResourceClaim", "gpu"))
    assert response["allowed"] and 'may not read the ResourceClaim "gpu"' in response["warnings"][0]


def test_a_silent_api_server_costs_one_deadline_however_many_claims(plane):
    pod = claiming_pod("ResourceClaim", "gpu")
    # One deadline for each of these would outlast the request's own timeout.
    pod["spec"]["resourceClaims"] += [{"name": f"c{n}", "resourceClaimName": f"c{n}"} for n in range(500)]
    with socket.create_server(("127.0.0.1", 0)) as silent:
        kubeconfig = plane.write_kubeconfig({"token": "t"}, f"https://127.0.0.1:{silent.getsockname()[1]}")
        response = answer(plane, kubeconfig, {"rereadSeconds": 0.2}, pod)
        assert response["allowed"] and "patch" not in response
        assert 'the ResourceClaim "gpu" could not be read' in response["warnings"][0]

        pod["spec"]["containers"][0]["resources"]["limits"] = {"nvidia.com/gpu": "1"}
        assert b"gpuwarden-preflight" in b64decode(answer(plane, kubeconfig, PATIENT, pod)["patch"])


def test_the_scheduler_places_a_dra_pod_with_its_preflight(plane, team):
    schedulable_node(plane, gpus=0)
    node = schedulable_node(plane, gpus=0)
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    devices = [{"name": "gpu-0"}, {"name": "gpu-1"}]
    spec = {"driver": "gpu.nvidia.com", "nodeName": node, "pool": pool, "devices": devices}
    plane.admin.create(f"{DRA}/resourceslices", {"metadata": {"name": node}, "spec": spec})
    where = opted_in(plane)

    with (
        running(plane, "kube-scheduler"),
        running(plane, "kube-controller-manager", "--controllers=resourceclaim-controller"),
    ):
        pods = [
            placed(plane, where, pod_with(plane, where, kind, exactly("gpu.nvidia.com")))
            for kind in ("ResourceClaim", "ResourceClaimTemplate")
        ]

    for pod in pods:
        (check,) = pod["spec"]["initContainers"]
        assert (pod["spec"]["nodeName"], check["name"], check["resources"]) == (
            node,
            "gpuwarden-preflight",
            {},
        )
    claims = plane.admin.items(f"{DRA}/namespaces/{where}/resourceclaims")
    given = [
        [each["device"] for each in claim["status"]["allocation"]["devices"]["results"]] for claim in claims
    ]
    assert sorted(given) == [["gpu-0"], ["gpu-1"]]
