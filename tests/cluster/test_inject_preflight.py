"""Users' GPU pods through the real API server, the chart's hooks and the real webhook."""

from base64 import b64decode

import pytest

from dev.chart import PATIENT, admission_objects, registered
from dev.operand_pods import gpu_pod, pod_review
from dev.operator_objects import existing
from dev.processes import wait_until
from dev.webhook import guarded
from kubeio.errors import ApiError
from tests.support.pod_admission import admit, changed, namespace, opted_in, reviews, unhooked

MUTATING = ["MutatingWebhookConfiguration"]
PREFLIGHT = "gpuwarden-preflight"
GPU = {"nvidia.com/gpu": "1"}


@pytest.fixture(scope="module", autouse=True)
def webhook(plane):
    rule = {"apiGroups": [""], "resources": ["limitranges"], "verbs": ["list", "watch"]}
    kubeconfig = plane.service_account("inject-preflight", "webhook", [rule])
    config = {"injection": {"agentUrl": "http://agent.ours.svc:9440", "avoidFailedNodes": False}}
    with guarded(plane, config, kinds=MUTATING, kubeconfig=kubeconfig) as server:
        review = pod_review(burstable("1", "2"), "team")
        wait_until(
            lambda: b"999m" in b64decode(server.post("/mutate/pods", review).json()["response"]["patch"]),
            "the webhook to list the LimitRanges",
        )
        yield server


@pytest.fixture(scope="module")
def team(plane):
    return opted_in(plane)


def container(name, resources=None, **fields):
    return {"name": name, "image": "registry.example/tool:1", "resources": resources or {}, **fields}


def guaranteed(cpu, memory="1Gi", **more):
    return {"limits": {"cpu": cpu, "memory": memory, **more}}


def both(cpu, memory="1Gi"):
    return {side: {"cpu": cpu, "memory": memory} for side in ("requests", "limits")}


def cpus(request, limit):
    return {"requests": {"cpu": request, "memory": "1Gi"}, "limits": {"cpu": limit, "memory": "2Gi"}}


def burstable(request, limit):
    asked = cpus(request, limit)
    return gpu_pod(asked | {"limits": asked["limits"] | GPU})


def test_the_container(plane, team):
    pod = gpu_pod(initContainers=[container("fetch")], automountServiceAccountToken=False)
    admitted = admit(plane, team, pod)
    assert admitted.spec["initContainers"][0] == {
        "name": "gpuwarden-preflight",
        "image": "gpuwarden:0.2.0",
        "imagePullPolicy": "IfNotPresent",
        "command": ["gpuwarden-agent", "preflight"],
        "env": [
            {"name": "GPUWARDEN_AGENT_URL", "value": "http://agent.ours.svc:9440"},
            {
                "name": "NODE_NAME",
                "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": "spec.nodeName"}},
            },
            {
                "name": "POD_NAME",
                "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": "metadata.name"}},
            },
            {
                "name": "POD_NAMESPACE",
                "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": "metadata.namespace"}},
            },
            {"name": "GPUWARDEN_FAILURE_WAIT_SECONDS", "value": "forever"},
        ],
        "resources": {},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
            "runAsNonRoot": True,
        },
        "terminationMessagePath": "/dev/termination-log",
        "terminationMessagePolicy": "File",
    }
    assert admitted.injections == ["inject-preflight"]
    assert changed(plane, team, pod) == {
        "/metadata/annotations",
        "/spec/initContainers/gpuwarden-preflight",
    }


@pytest.mark.parametrize("name", ["gpu", "gpu.shared", "mig-1g.10gb", "mig-1g.10gb.shared"])
def test_each_kind_of_gpu(plane, team, name):
    assert admit(plane, team, gpu_pod({"limits": {f"nvidia.com/{name}": 2}})).injections == [
        "inject-preflight"
    ]


def annotated(annotations, **spec):
    pod = gpu_pod(**spec)
    pod["metadata"]["annotations"] = annotations
    return pod


@pytest.mark.parametrize(
    ("pod", "is_reviewed"),
    [
        pytest.param(gpu_pod({}), False, id="no GPU"),
        pytest.param(gpu_pod({"limits": {"nvidia.com/gpu": "0"}}), False, id="zero"),
        pytest.param(gpu_pod({"limits": {"nvidia.com/gpumem": "9", "amd.com/gpu": "1"}}), False, id="others"),
        pytest.param(annotated({"kubernetes.io/config.mirror": "a"}, nodeName="gpu-1"), False, id="mirror"),
        pytest.param(annotated({"gpuwarden.dev/preflight": "disabled"}), True, id="opted out"),
        pytest.param(gpu_pod(os={"name": "windows"}), True, id="Windows"),
        pytest.param(gpu_pod(nodeSelector={"kubernetes.io/os": "windows"}), True, id="Windows nodes"),
    ],
)
def test_pods_that_are_left_alone(plane, webhook, team, pod, is_reviewed):
    before = reviews(webhook)
    assert changed(plane, team, pod) == set()
    assert reviews(webhook) - before == is_reviewed
    assert "patch" not in webhook.post("/mutate/pods", pod_review(pod, team)).json()["response"]


def test_only_namespaces_that_opt_in(plane, webhook):
    before = reviews(webhook)
    for labels in ({}, {"gpuwarden.dev/preflight": "disabled"}):
        assert admit(plane, namespace(plane, labels), gpu_pod()).injections == []
    assert reviews(webhook) == before


@pytest.mark.parametrize("profile_on", ["pod", "container"])
def test_a_restricted_pod_stays_restricted(plane, profile_on):
    where = opted_in(plane, {"pod-security.kubernetes.io/enforce": "restricted"})
    with pytest.raises(ApiError, match="violates PodSecurity"):
        admit(plane, where, gpu_pod())
    pod = gpu_pod()
    owner = pod["spec"]["containers"][0]
    owner["securityContext"] = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    security = (owner if profile_on == "container" else pod["spec"]).setdefault("securityContext", {})
    security |= {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    assert "runAsUser" not in admit(plane, where, pod).container(PREFLIGHT)["securityContext"]


@pytest.mark.parametrize(("pods", "ours"), [({}, None), ({"runAsNonRoot": True}, False)])
def test_it_may_start_as_root_in_a_pod_of_uid_0(plane, team, pods, ours):
    admitted = admit(plane, team, gpu_pod(securityContext={"runAsUser": 0, **pods}))
    assert admitted.container(PREFLIGHT)["securityContext"].get("runAsNonRoot") is ours


BURSTABLE = cpus("1", "2")
SIZES = {
    "best effort": (gpu_pod(), "BestEffort", {}),
    "whole CPUs": (gpu_pod(guaranteed("4", **GPU)), "Guaranteed", both("3999m")),
    "one CPU in millis": (gpu_pod(guaranteed("1000m", **GPU)), "Guaranteed", both("999m")),
    "part of a CPU": (gpu_pod(guaranteed("1500m", **GPU)), "Guaranteed", both("1500m")),
    "burstable": (burstable("1", "2"), "Burstable", cpus("999m", "1999m")),
    "a whole limit": (burstable("1999m", "2"), "Burstable", cpus("1999m", "1999m")),
    "a whole request": (burstable("2", "2500m"), "Burstable", cpus("1999m", "2500m")),
    "no request": (burstable("0", "1"), "Burstable", cpus("0", "999m")),
    "GPU in the second container": (
        gpu_pod(
            containers=[container("log", guaranteed("100m")), container("gpu", guaranteed("2", "3Gi", **GPU))]
        ),
        "Guaranteed",
        both("1999m", "3Gi"),
    ),
    "sidecar": (
        gpu_pod(
            guaranteed("2", **GPU),
            initContainers=[container("mesh", guaranteed("1"), restartPolicy="Always")],
        ),
        "Guaranteed",
        both("1999m"),
    ),
    "GPU in an init container": (
        gpu_pod(guaranteed("1"), initContainers=[container("warm", guaranteed("8", "4Gi", **GPU))]),
        "Guaranteed",
        both("7999m", "4Gi"),
    ),
    "huge pages": (gpu_pod(guaranteed("2", **GPU, **{"hugepages-2Mi": "2Mi"})), "Guaranteed", both("1999m")),
}
POD_LEVEL = {
    "pod level only": (gpu_pod() | {"spec": gpu_pod()["spec"] | {"resources": both("4")}}, "Guaranteed", {}),
    "pod level too": (
        gpu_pod() | {"spec": gpu_pod(guaranteed("4", **GPU))["spec"] | {"resources": both("4")}},
        "Guaranteed",
        both("3999m"),
    ),
}


def quota_used(plane, create):
    """What the API server charges for one pod."""
    where = opted_in(plane)
    names = ("requests.nvidia.com/gpu", "requests.ephemeral-storage", "requests.cpu", "requests.memory")
    names += ("limits.cpu", "limits.memory")
    hard, used = dict.fromkeys(names, "1Ti"), dict.fromkeys(names, "0")
    path = f"/api/v1/namespaces/{where}/resourcequotas"
    plane.admin.create(path, {"metadata": {"name": "all"}, "spec": {"hard": hard}})
    plane.admin.patch(f"{path}/all/status", {"status": {"hard": hard, "used": used}})

    def is_charged():
        try:
            created.append(create(where))
        except ApiError as error:
            if "status unknown for quota" not in str(error):
                raise
            return False
        return plane.admin.get(f"{path}/all")["status"]["used"] != used

    created = []
    wait_until(is_charged, "the quota to be enforced")
    return created[-1].injections, plane.admin.get(f"{path}/all")["status"]["used"]


@pytest.mark.parametrize("size", SIZES | POD_LEVEL)
def test_qos_and_quota_come_out_as_before(plane, team, size):
    pod, qos, copied = (SIZES | POD_LEVEL)[size]
    before, after = unhooked(plane, team, pod), admit(plane, team, pod)
    if size in POD_LEVEL and "resources" not in before.spec:
        pytest.skip("this Kubernetes has no pod-level resources")
    assert after.container(PREFLIGHT)["resources"] == copied
    assert before.pod["status"]["qosClass"] == after.pod["status"]["qosClass"] == qos
    if qos != "BestEffort":  # A quota on CPU refuses those.
        opted_out = pod | {
            "metadata": pod["metadata"] | {"annotations": {"gpuwarden.dev/preflight": "disabled"}}
        }
        injections, without = quota_used(plane, lambda where: admit(plane, where, opted_out, store=True))
        assert injections == []
        assert quota_used(plane, lambda where: admit(plane, where, pod, store=True)) == (
            ["inject-preflight"],
            without,
        )


def limited(plane, **limit):
    """A namespace whose LimitRange the API server enforces. The webhook may not know of it yet."""
    where = opted_in(plane)
    spec = {"limits": [{"type": "Container", **limit}, {"type": "Pod", "max": {"memory": "1Ti"}}]}
    plane.admin.create(f"/api/v1/namespaces/{where}/limitranges", {"metadata": {"name": "all"}, "spec": spec})
    wait_until(
        lambda: refusal(plane, where, gpu_pod(guaranteed("2", "2Ti"))), "the LimitRange to be enforced"
    )
    return where


def refusal(plane, where, pod):
    try:
        admit(plane, where, pod)
    except ApiError as error:
        return str(error)
    return None


def test_a_limit_range_adds_nothing_and_refuses_nothing(plane):
    default = {"cpu": "16", "memory": "64Gi", "ephemeral-storage": "100Gi"}
    where = limited(plane, default=default, min={"cpu": "1"}, maxLimitRequestRatio={"cpu": "2"})
    pod = gpu_pod(BURSTABLE | {"limits": BURSTABLE["limits"] | GPU | {"ephemeral-storage": "1Gi"}})
    expected = {side: asked | {"ephemeral-storage": "1Gi"} for side, asked in BURSTABLE.items()}
    wait_until(lambda: not refusal(plane, where, pod), "the webhook to learn of the LimitRange")
    assert admit(plane, where, pod).container(PREFLIGHT)["resources"] == expected
    defaulted = admit(plane, where, gpu_pod()).container(PREFLIGHT)["resources"]
    assert defaulted["limits"] == default | {"cpu": "15999m"}


@pytest.mark.parametrize(
    ("limit", "roomy", "lowered"),
    [
        ({"min": {"cpu": "1"}}, ("2", "4"), ("1999m", "3999m")),
        ({"maxLimitRequestRatio": {"cpu": "2"}}, ("2", "3"), ("1999m", "2999m")),
    ],
)
def test_cpu_that_is_never_pinned_is_lowered_only_within_a_limit_range(plane, limit, roomy, lowered):
    where = limited(plane, **limit)
    at_the_edge = burstable("1", "2")
    wait_until(lambda: not refusal(plane, where, at_the_edge), "the webhook to learn of the LimitRange")
    assert admit(plane, where, at_the_edge).container(PREFLIGHT)["resources"] == cpus("1", "2")
    assert admit(plane, where, burstable(*roomy)).container(PREFLIGHT)["resources"] == cpus(*lowered)


def test_a_pod_at_a_limit_ranges_minimum_is_let_through_until_the_range_goes(plane):
    where = limited(plane, min={"cpu": "2"})
    pod = gpu_pod(guaranteed("2", **GPU))
    wait_until(lambda: not refusal(plane, where, pod), "the webhook to learn of the LimitRange")
    admitted = admit(plane, where, pod)
    assert admitted.injections == [] and "a LimitRange's minimum of CPU" in admitted.warnings[0]
    assert admit(plane, where, gpu_pod(guaranteed("3", **GPU))).injections == ["inject-preflight"]
    plane.admin.delete(f"/api/v1/namespaces/{where}/limitranges/all")
    wait_until(lambda: not refusal(plane, where, pod) and admit(plane, where, pod).injections, "an injection")


@pytest.mark.parametrize("key", ["max", "maxLimitRequestRatio"])
def test_a_limit_range_never_gives_the_check_a_gpu(plane, key):
    where = limited(plane, **{key: GPU})
    pod = gpu_pod(guaranteed("2", **GPU))
    wait_until(
        lambda: not refusal(plane, where, pod) and not admit(plane, where, pod).injections,
        "the webhook to learn of the LimitRange",
    )
    assert "would make the check ask for nvidia.com/gpu" in admit(plane, where, pod).warnings[0]


@pytest.mark.parametrize("key", ["min", "maxLimitRequestRatio"])
def test_an_odd_limit_range_costs_only_itself(plane, webhook, key):
    ranges = f"/api/v1/namespaces/{opted_in(plane)}/limitranges"
    spec = {"limits": [{"type": "Container", key: {"cpu": "1e1002"}}]}
    with existing(plane, ranges, {"metadata": {"name": "odd"}, "spec": spec}):
        where = limited(plane, min={"cpu": "2"})
        pod = gpu_pod(guaranteed("2", **GPU))
        wait_until(lambda: not refusal(plane, where, pod), "the webhook to learn of a later LimitRange")
    assert "a background task broke" not in webhook.process.output()


def test_a_name_that_is_taken(plane, team):
    pod = gpu_pod(initContainers=[container("gpuwarden-preflight")])
    names = [each["name"] for each in admit(plane, team, pod).spec["initContainers"]]
    assert names == ["gpuwarden-preflight-2", "gpuwarden-preflight"]


def test_annotations_at_the_limit(plane, team):
    admitted = admit(plane, team, annotated({"a": "x" * (256 * 1024 - 1)}))
    assert admitted.container(PREFLIGHT) and admitted.injections == []


def test_reinvocation_and_a_copy_change_nothing_more(plane, webhook, team):
    once = admit(plane, team, gpu_pod()).pod
    assert admit(plane, team, once).pod == once
    (second,) = admission_objects(plane, webhook.url, PATIENT, MUTATING)
    second["metadata"]["name"] = "a-gpuwarden"
    second["webhooks"] = [hook | {"reinvocationPolicy": "IfNeeded"} for hook in second["webhooks"]]
    with registered(plane, [second]):
        before = reviews(webhook)
        assert admit(plane, team, gpu_pod()).pod == once
        assert reviews(webhook) - before == 3
