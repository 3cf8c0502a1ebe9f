"""GPUs on offer, layouts in effect, upgrades, the operator's objects and templates."""

import pytest

from dev.fleet_objects import operand_pod, operand_pods, serving_node, waiting
from dev.operand_pods import gpu_pod
from dev.operator_objects import CONTAINER_NODE, cluster_policy, config_map, mig_config_map
from gpuwarden.objects.selectors import has_labels
from tests.support.fleet import (
    changed,
    cures,
    findings,
    first_line,
    found,
    saved_audit,
)

D, N = "nvidia.com/gpu.deploy.", "nvidia.com/"
GPU, STATE = "nvidia.com/gpu", "nvidia.com/gpu-driver-upgrade-state"
UNMANAGED = dict.fromkeys(CONTAINER_NODE)
SINGLE = {
    N + "gpu.product": "NVIDIA-H100-80GB-HBM3-MIG-1g.10gb",
    N + "gpu.count": "56",
    N + "mig.config": "all-1g.10gb",
}
MIXED = {N + "mig-1g.10gb.count": "16", N + "mig-3g.40gb.count": "8"}


@pytest.mark.parametrize(
    ("labels", "offers", "line", "is_fault"),
    [
        ({}, {GPU: 8}, "a serves 8 of its 8 physical GPUs, as 8 nvidia.com/gpu.", False),
        (
            {},
            {GPU: 7},
            "a serves 7 of its 8 physical GPUs, as 7 nvidia.com/gpu, because the driver lists",
            True,
        ),
        (
            {},
            {},
            "a does not serve its 8 physical GPUs, because no device plugin has registered a GPU.",
            True,
        ),
        (
            {N + "gpu.replicas": "4"},
            {GPU + ".shared": 32, GPU: 0},
            "serves 8 of its 8 physical GPUs, as 32",
            False,
        ),
        ({N + "gpu.replicas": "4"}, {GPU: 24}, "serves 6 of its 8", True),
        ({N + "gpu.replicas": "4"}, {GPU: 8}, "serves 8 of its 8", False),
        ({N + "gpu.replicas": "125"}, {GPU: "1k"}, "serves 8 of its 8 physical GPUs, as 1000", False),
        ({"gpuwarden.dev/gpu.count": "8", N + "gpu.count": "7"}, {GPU: 7}, "serves 7 of its 8", True),
        (SINGLE, {GPU: 56}, "serves 8 of its 8 physical GPUs, as 56", False),
        ({N + "gpu.count": "6"}, {GPU: 8}, "serves 8 of its 8", False),
        ({N + "gpu.replicas": "0", N + "mig.strategy": "mixed"}, {}, "MIG is on with no instance", True),
        (UNMANAGED | {N + "dra-kubelet-plugin": "true"}, {}, "cannot be told", False),
        (SINGLE, {GPU: 49}, "serves 7 of its 8", True),
        (MIXED, {N + "mig-1g.10gb": 16, N + "mig-3g.40gb": 8}, "serves 8 of its 8", False),
        (MIXED, {N + "mig-1g.10gb": 16, N + "mig-3g.40gb": 8, GPU: 2}, "serves 8 of its 8", False),
        (MIXED, {N + "mig-1g.10gb": 16}, "because", True),
        (UNMANAGED, {"volcano.sh/vgpu-number": 80}, "as 80 volcano.sh/vgpu-number.", False),
        (UNMANAGED, {N + "hostdev": 4, "amd.com/gpu": 1}, "does not serve", True),
        ({D + "operands": "false"}, {}, "because all of its operands are switched off", False),
        (UNMANAGED | {N + "gpu.workload.config": "vm-passthrough"}, {}, "passes its GPUs through", False),
    ],
)
def test_what_a_node_serves(labels, offers, line, is_fault):
    objects = serving_node("a", labels, offers), mig_config_map("a-mig-config")
    assert line in first_line(*objects)
    assert found(saved_audit(*objects)) == ({"gpus-not-offered": ("fault", ["a"])} if is_fault else {})


def test_withdrawn_gpus_and_a_node_with_nothing_but_capacity():
    status = {"capacity": {GPU: "4"}, "allocatable": {GPU: "3"}}
    assert findings({"kind": "Node", "metadata": {"name": "a"}, "status": status}) == [
        "fault gpus-not-offered a: it offers only 3 of 4 nvidia.com/gpu: "
        "the device plugin has withdrawn some as unhealthy"
    ]


def test_a_node_that_is_not_ready_serves_nothing_and_its_pods_are_not_believed():
    node = changed(serving_node("a"), status={"conditions": [{"type": "Ready", "status": "Unknown"}]})
    assert findings(node, cluster_policy({}), *operand_pods("a", dcgm=None)) == [
        "fault gpus-not-offered a: it serves none of its 8 GPUs: it is not Ready"
    ]


def resource_slice(node, gpus, generation=1, driver="gpu.nvidia.com"):
    devices = [
        {"name": f"gpu-{gpu}-mig-{part}", "attributes": {"parentUUID": {"string": f"GPU-{gpu}"}}}
        for gpu in range(gpus)
        for part in range(2)
    ]
    spec = {"driver": driver, "nodeName": node, "pool": {"generation": generation}, "devices": devices}
    return {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "spec": spec}


@pytest.mark.parametrize(
    ("slices", "line"),
    [
        ([resource_slice("a", 8)], "a serves 8 of its 8 physical GPUs, as 16 gpu.nvidia.com."),
        ([resource_slice("a", 8), resource_slice("a", 6, generation=2)], "a serves 6 of its 8"),
        (
            [resource_slice("b", 8), resource_slice("a", 8, driver="compute-domain.nvidia.com")],
            "a does not serve",
        ),
        ([], "Whether a serves its 8 physical GPUs cannot be told"),
    ],
)
def test_under_dra_the_slices_count(slices, line):
    assert first_line(serving_node("a", UNMANAGED | {D + "dra-driver": "true"}, {}), *slices).startswith(line)


@pytest.mark.parametrize(
    ("strategy", "labels", "offers", "instead"),
    [
        (
            "single",
            {N + "mig.config.state": None},
            {GPU: 8},
            "that layout is not applied: the node offers whole GPUs",
        ),
        ("single", {}, {GPU: 8}, 'its state is "success", but the node offers whole GPUs'),
        ("single", SINGLE | {N + "mig.config": "all-3g.40gb"}, {GPU: 56}, "offers instances of 1g.10gb"),
        ("single", SINGLE | {N + "mig.config": "all-disabled"}, {GPU: 56}, "offers instances of 1g.10gb"),
        ("mixed", {}, {GPU: 8}, "offers whole GPUs"),
        ("mixed", {}, {N + "mig-3g.40gb": 16}, "offers instances of 3g.40gb"),
        ("mixed", {}, {N + "mig-1g.10gb": 49, GPU: 1}, "offers whole GPUs beside its instances"),
        ("mixed", {N + "mig-1g.10gb.count": "32"}, {N + "mig-1g.10gb": 32}, "1g.10gb in place of 56"),
        ("mixed", {N + "mig-1g.10gb.count": "56"}, {N + "mig-1g.10gb": 56}, None),
        ("single", SINGLE, {GPU: 56}, None),
        ("single", {}, {GPU: 56}, None),
        ("mixed", {}, {N + "mig-1g.10gb.shared": 112}, None),
        ("mixed", {N + "mig.config.state": "pending"}, {GPU: 8}, None),
    ],
)
def test_a_layout_that_has_not_taken_effect(strategy, labels, offers, instead):
    asked = {N + "mig.config": "all-1g.10gb", N + "mig.config.state": "success", D + "mig-manager": "true"}
    node, policy = serving_node("a", asked | labels, offers), cluster_policy({"mig": {"strategy": strategy}})
    told = findings(node, policy, mig_config_map("a-mig-config"))
    assert [("config-not-applied" in each, each.endswith(instead)) for each in told] == [(True, True)] * bool(
        instead
    )


def test_a_config_map_is_missed_only_where_the_input_has_config_maps():
    objects = serving_node("a"), cluster_policy({"devicePlugin": {"config": {"name": "dp"}}})
    elsewhere = changed(config_map("dp", {"a": ""}), metadata={"namespace": "kube-system"})
    assert findings(*objects) == []
    assert found(saved_audit(*objects, elsewhere)) == {"config-map-unusable": ("fault", ["a"])}


def upgrading(*states, cordoned=(), **upgrade_policy):
    nodes = [
        changed(serving_node(f"n{number}", {STATE: state}), spec={"unschedulable": number in cordoned})
        for number, state in enumerate(states)
    ]
    pods = [pod for number in range(len(states)) for pod in operand_pods(f"n{number}")]
    return [*nodes, *pods, cluster_policy({"driver": {"upgradePolicy": upgrade_policy}})]


def job(name, **labels):
    return gpu_pod(nodeName="n0") | {
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "team", "labels": labels},
    }


QUEUE = ["upgrade-required", "upgrade-required", "upgrade-done"]


def test_a_container_holds_the_slot_and_the_queued_nodes_are_no_fault():
    looping = operand_pod("driver", "n0", init=waiting("CrashLoopBackOff", 300))
    assert findings(*upgrading("pod-restart-required", *QUEUE, cordoned=[0]), looping) == [
        "fault upgrade-stalled n0: it has held an upgrade slot since 2026-01-01 00:00 UTC, and is in "
        "pod-restart-required: driver: the container k8s-driver-manager is crash-looping "
        "(CrashLoopBackOff, 300 "
        "restarts). The fleet has 2 upgrade-required, 1 pod-restart-required, 1 upgrade-done"
    ]


def test_a_job_holds_the_slot():
    fleet = upgrading(
        "wait-for-jobs-required", *QUEUE, cordoned=[0], waitForCompletion={"podSelector": "long"}
    )
    [finding] = findings(*fleet, job("train", long="yes"), job("short"))
    assert (
        finding.startswith("warning upgrade-stalled n0") and "waits for the jobs team/train to end" in finding
    )


@pytest.mark.parametrize(
    ("allowed", "app", "severity"), [(0, "llm", "fault"), (1, "llm", "warning"), (0, "web", "warning")]
)
def test_a_disruption_budget_holds_the_slot(allowed, app, severity):
    budget = {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": "keep", "namespace": "team"},
        "spec": {"selector": {"matchExpressions": [{"key": "app", "operator": "In", "values": [app]}]}},
        "status": {"disruptionsAllowed": allowed},
    }
    [finding] = findings(*upgrading("drain-required", *QUEUE, cordoned=[0]), job("serve", app="llm"), budget)
    assert finding.startswith(severity) and ("team/keep allows no eviction of team/serve" in finding) == (
        severity == "fault"
    )


def test_a_pod_is_tried_only_against_the_budgets_that_share_a_label_with_it(monkeypatch):
    def budget(number):
        selector = {"matchLabels": {"app": "llm", "job": str(number)}}
        return {
            "kind": "PodDisruptionBudget",
            "metadata": {"name": f"keep-{number}", "namespace": "team"},
            "spec": {"selector": selector},
            "status": {"disruptionsAllowed": 0},
        }

    tried = []
    monkeypatch.setattr(
        "gpuwarden.objects.selectors.has_labels", lambda *each: tried.append(each) or has_labels(*each)
    )
    fleet = upgrading("drain-required", *QUEUE, cordoned=[0])
    [finding] = findings(*fleet, job("serve", app="llm", job="499"), *map(budget, range(500)))
    assert "team/keep-499 allows no eviction" in finding and len(tried) == 2


@pytest.mark.parametrize(
    ("fleet", "words"),
    [
        (
            upgrading("upgrade-done", *QUEUE, cordoned=[0]),
            "maxUnavailable (25% of 4 nodes) is used up by n0 (cordoned)",
        ),
        (
            upgrading("upgrade-failed", *QUEUE, maxUnavailable=3),
            "maxParallelUpgrades (1) is used up by n0 (upgrade-failed)",
        ),
        (upgrading("upgrade-done", *QUEUE, cordoned=[0], maxUnavailable="26%"), None),
        (upgrading("upgrade-done", "upgrade-done", cordoned=[0]), None),
        (upgrading("validation-required", *QUEUE, cordoned=[0]), None),
        (upgrading(*QUEUE), None),
    ],
)
def test_unavailable_nodes_block_the_queue(fleet, words):
    stalled = [each for each in findings(*fleet) if "upgrade-stalled" in each]
    assert [
        each.startswith("fault upgrade-stalled cluster-policy") and words in each for each in stalled
    ] == [True] * bool(words)


def test_a_cluster_policy_that_is_not_ready():
    policy = changed(cluster_policy({}), status={"state": "notReady"})
    assert found(saved_audit(policy, serving_node("a"))) == {
        "cluster-policy-not-ready": ("fault", ["cluster-policy"])
    }
    assert findings(policy, serving_node("a", {STATE: "validation-required"})) == []


def driver(name, **spec):
    return {
        "apiVersion": "nvidia.com/v1alpha1",
        "kind": "NVIDIADriver",
        "metadata": {"name": name},
        "spec": spec,
    }


@pytest.mark.parametrize(
    ("other", "overlap"), [({}, True), ({"default": True}, False), ({"nodeSelector": {"pool": "y"}}, False)]
)
def test_two_drivers_on_one_node(other, overlap):
    policy = cluster_policy({"driver": {"useNvidiaDriverCRD": True}})
    result = saved_audit(
        policy,
        serving_node("a", {"pool": "x"}),
        driver("x", nodeSelector={"pool": "x"}),
        driver("rest", **other),
    )
    assert found(result) == ({"drivers-overlap": ("fault", ["a"])} if overlap else {})


def test_gpus_on_a_node_that_has_lost_nfds_label():
    nfd = "feature.node.kubernetes.io/pci-"
    lost = UNMANAGED | {nfd + "10de.present": None, nfd + "0302_10de_2330.present": "true"}
    assert "nfd-label-lost" in found(saved_audit(serving_node("a", lost | {N + "gpu.present": "false"}, {})))
    assert findings(serving_node("a", lost), cluster_policy({})) == []


def test_the_agents_warning():
    health = {"type": "GPUHealthy", "status": "True", "reason": "RowRemapPending", "message": "GPU 3"}
    assert findings(changed(serving_node("a"), status={"conditions": [health]})) == [
        "warning gpu-warning a: the agent warns of RowRemapPending: GPU 3"
    ]


@pytest.mark.parametrize(
    ("health", "key", "warned"),
    [("false", "healthy", True), ("true", "healthy", False), ("false", "failure", False)],
)
def test_a_pod_from_before_the_upgrade_on_a_failed_node(health, key, warned):
    terms = [
        {"matchExpressions": [{"key": f"gpuwarden.dev/{key}", "operator": "NotIn", "values": ["false"]}]}
    ]
    affinity = {
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    }
    result = saved_audit(
        serving_node("n0", {"gpuwarden.dev/healthy": health}),
        changed(job("old"), spec={"affinity": affinity}),
    )
    assert found(result) == ({"affinity-on-health": ("warning", ["team/old"])} if warned else {})


MISTYPED = {"metadata": {"labels": {N + "gpu.workload.config": "vm_vgpu"}}}


@pytest.mark.parametrize(
    ("version", "kind", "template", "resource"),
    [
        (
            "machine.openshift.io/v1beta1",
            "MachineSet",
            {"spec": MISTYPED},
            "machinesets.machine.openshift.io",
        ),
        ("cluster.x-k8s.io/v1beta1", "MachineDeployment", MISTYPED, "machinedeployments.cluster.x-k8s.io"),
    ],
)
def test_other_templates(version, kind, template, resource):
    pool = {
        "apiVersion": version,
        "kind": kind,
        "metadata": {"name": "gpus", "namespace": "pools"},
        "spec": {"template": template},
    }
    assert found(saved_audit(pool)) == {"unknown-value": ("fault", ["pools/gpus"])}
    assert cures(pool) == [f"kubectl edit {resource} gpus -n pools"]


@pytest.mark.parametrize(("profile", "instances"), [("1g.10gb", 56), ("1g.20gb", 32), ("3g.40gb", 16)])
def test_the_name_of_a_layout_tells_how_many_gpus_its_instances_are_on(profile, instances):
    labels = {key: value.replace("1g.10gb", profile) for key, value in SINGLE.items()}
    node = serving_node("a", labels | {N + "gpu.count": str(instances)}, {GPU: instances})
    assert first_line(node).startswith("a serves 8 of its 8 physical GPUs")


def test_another_plugin_that_has_stopped_is_no_opt_out():
    node = changed(serving_node("a"), status={"allocatable": {GPU: "0"}})
    assert found(saved_audit(node, cluster_policy({"devicePlugin": {"enabled": False}}))) == {
        "gpus-not-offered": ("fault", ["a"])
    }


def test_a_node_that_no_nvidia_driver_selects_needs_a_driver_on_its_host():
    others = (
        cluster_policy({"driver": {"useNvidiaDriverCRD": True}}),
        driver("x", nodeSelector={"pool": "x"}),
        *operand_pods("a", driver=None),
    )
    assert findings(serving_node("a"), *others) == []
    assert findings(serving_node("a", offers={}), *others)[-1].endswith("No NVIDIADriver selects the node")


def test_a_layout_under_none_points_at_cluster_policy():
    node = serving_node("a", {N + "mig.config": "all-1g.10gb", D + "mig-manager": "true"})
    assert cures(node, cluster_policy({"mig": {"strategy": "none"}})) == [
        "kubectl describe clusterpolicies.nvidia.com cluster-policy"
    ]


def test_a_plugin_config_that_cannot_work_points_at_its_config_map():
    policy = cluster_policy({"devicePlugin": {"config": {"name": "dp", "default": "a"}}})
    assert cures(serving_node("a"), policy, config_map("dp", {"a": "version: v9"})) == [
        "kubectl describe configmap -n gpu-operator dp"
    ]


@pytest.mark.parametrize(
    ("capacity", "replicas", "line"),
    [
        (
            "4",
            "1",
            "a serves 4 of its 8 physical GPUs, as 28 nvidia.com/mig-1g.10gb, because the device plugin",
        ),
        ("8", "1", "a serves 8 of its 8"),
        ("4", "0", "a serves 8 of its 8"),
    ],
)
def test_whole_gpus_that_are_all_withdrawn_beside_instances(capacity, replicas, line):
    labels = {N + "mig-1g.10gb.count": "28", N + "gpu.replicas": replicas}
    node = serving_node("a", labels, {N + "mig-1g.10gb": 28, GPU: 0})
    node["status"]["capacity"][GPU] = capacity
    assert first_line(node).startswith(line)
