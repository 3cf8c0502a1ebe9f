"""`audit` and `explain` on files."""

import json
import re

import pytest

from dev.operand_pods import vgpu_device_manager_pod
from dev.operator_objects import cluster_policy, manager_pod, mig_config_map, node_pool, vgpu_config_map
from tests.support.fleet import found, gpuwarden, kubectl_list, node

D = "nvidia.com/gpu.deploy."
MIG, MIG_STATE = "nvidia.com/mig.config", "nvidia.com/mig.config.state"
DRIVER_PAUSE, MIG_PAUSE = "paused-for-driver-upgrade", "paused-for-mig-change"
OPERATOR = manager_pod("gpu-operator", "control")


def audit(*objects, flags=()):
    return gpuwarden("audit", "-f", "-", "-o", "json", *flags, stdin=kubectl_list(*objects))


def commands(result):
    return [item["command"] for group in json.loads(result.stdout)["findings"] for item in group["items"]]


def condition(kind, status, message="", minute=0):
    return {
        "type": kind,
        "status": status,
        "message": message,
        "lastHeartbeatTime": f"2020-01-01T10:{minute:02}:00Z",
    }


def test_the_json_report():
    plain = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "cpu"}}
    result = audit(node("b", {D + "dcgm": "no"}), node("ok"), plain)
    assert result.exit_code == 1
    report = json.loads(result.stdout)
    assert [f"{each['what']}: {each['why']}" for each in report.pop("facts")["notChecked"]] == report[
        "notChecked"
    ]
    assert report == {
        "version": 1,
        "operatorNamespace": None,
        "checked": {"nodes": 2, "nodePools": 0},
        "faults": 1,
        "warnings": 0,
        "findings": [
            {
                "rule": "deploy-near-miss",
                "severity": "fault",
                "nodes": ["b"],
                "items": [
                    {
                        "kind": "Node",
                        "name": "b",
                        "severity": "fault",
                        "message": 'nvidia.com/gpu.deploy.dcgm is "no", which the operator does not read as '
                        '"false": set it to "false"',
                        "command": "kubectl label node b --overwrite nvidia.com/gpu.deploy.dcgm=false",
                        "effect": None,
                        "diagnosis": None,
                        "evidence": [],
                        "setApartBy": None,
                        "facts": {"key": D + "dcgm", "atFault": ["no"], "fix": {D + "dcgm": "false"}},
                        "group": 1,
                    }
                ],
            }
        ],
        "notChecked": [
            "GPU health and missing agents: no gpuwarden agent was found",
            "the operands' pods: the GPU Operator was not found; add its pods to the input",
            "whether the deploy labels are left over: the GPU Operator was not found; "
            "add its pods to the input",
        ],
    }


def test_warnings_alone_exit_0():
    result = audit(node("a", {D + "dcgm": "later"}))
    assert (result.exit_code, found(result)) == (0, {"deploy-custom-value": ("warning", ["a"])})


@pytest.mark.parametrize(
    ("labels", "rule", "command"),
    [
        ({MIG_STATE: "failed"}, "state-failed", "spec.nodeName=a,spec.serviceAccountName=nvidia-mig-manager"),
        ({"nvidia.com/vgpu.config.state": "failed"}, "state-failed", "=nvidia-vgpu-device-manager"),
        ({"nvidia.com/cc.mode.state": "failed"}, "state-failed", "=nvidia-cc-manager"),
        ({"nvidia.com/gpu-driver-upgrade-state": "upgrade-failed"}, "state-failed", "=upgrade-required"),
        ({"nvidia.com/gpu.product": "A100-MIG-INVALID"}, "mig-invalid", "nvidia.com/mig.config=all-disabled"),
        ({"nvidia.com/gpu.present": "false"}, "leftover-deploy-labels", f" {D}driver- "),
    ],
)
def test_what_no_write_shows(labels, rule, command):
    result = audit(node("a", labels))
    assert (result.exit_code, found(result)) == (1, {rule: ("fault", ["a"])})
    assert command in commands(result)[0]


def test_a_queued_upgrade_and_an_opt_out_on_a_node_without_gpus_are_clean():
    gone = node("gone")
    gone["metadata"]["labels"] = {"nvidia.com/gpu.present": "false", D + "driver": "false"}
    assert found(audit(gone, node("a", {"nvidia.com/gpu-driver-upgrade-state": "upgrade-required"}))) == {}


def with_status(account, **status):
    return manager_pod(account, "a") | {"status": status}


def init(**state):
    return [{"name": "k8s-driver-manager", "state": state}]


CC = {D + "dcgm": "paused-for-cc-mode-change", "nvidia.com/cc.mode": "on"}
VGPU = {D + "dcgm": "paused-for-vgpu-change"}
DRIVER = {D + "dcgm": DRIVER_PAUSE}


@pytest.mark.parametrize(
    ("labels", "pod", "owner"),
    [
        (DRIVER, manager_pod("nvidia-driver", "elsewhere"), "is gone"),
        (DRIVER, manager_pod("nvidia-mig-manager", "a"), "is gone"),
        (DRIVER, with_status("nvidia-driver", phase="Failed"), "is gone"),
        (DRIVER, manager_pod("nvidia-driver", "a"), None),
        (DRIVER, manager_pod("nvidia-gpu-driver-default-ubuntu24.04", "a"), None),
        (DRIVER, with_status("nvidia-driver", initContainerStatuses=init(terminated={"exitCode": 1})), None),
        (DRIVER, with_status("nvidia-driver", phase="Running", initContainerStatuses=init(running={})), None),
        (
            DRIVER,
            with_status("nvidia-driver", initContainerStatuses=init(terminated={"exitCode": 0})),
            "has finished",
        ),
        ({D + "dcgm": MIG_PAUSE, MIG_STATE: "pending"}, manager_pod("nvidia-mig-manager", "a"), None),
        ({D + "dcgm": MIG_PAUSE, MIG_STATE: "rebooting"}, manager_pod("nvidia-mig-manager", "a"), None),
        (
            {D + "dcgm": MIG_PAUSE, MIG_STATE: "success"},
            manager_pod("nvidia-mig-manager", "a"),
            "has finished",
        ),
        ({D + "dcgm": MIG_PAUSE, D + "mig-manager": DRIVER_PAUSE}, manager_pod("nvidia-driver", "a"), None),
        (VGPU, manager_pod("nvidia-vgpu-device-manager", "a"), None),
        (
            VGPU | {"nvidia.com/vgpu.config.state": "success"},
            manager_pod("nvidia-vgpu-device-manager", "a"),
            "has finished",
        ),
        (CC | {"nvidia.com/cc.mode.state": "off"}, manager_pod("nvidia-cc-manager", "a"), None),
    ],
)
def test_a_pause_is_abandoned_when_its_owner_is_gone_or_has_finished(labels, pod, owner):
    result = audit(node("a", labels), pod, OPERATOR)
    assert found(result) == ({"pause-abandoned": ("fault", ["a"])} if owner else {})
    assert owner is None or f", {owner}: " in result.stdout


@pytest.mark.parametrize(
    ("script", "state", "deadlocked"),
    [(None, "running", True), (None, "terminated", False), ("nvidia-validator", "running", False)],
)
def test_a_new_vgpu_manager_pod_that_waits_for_the_validator_it_paused(script, state, deadlocked):
    [waiter] = vgpu_device_manager_pod()["spec"]["initContainers"]
    status = {"name": waiter["name"], "state": {state: {"exitCode": 0}}}
    pod = with_status("nvidia-vgpu-device-manager", phase="Pending", initContainerStatuses=[status])
    pod["spec"]["initContainers"] = [waiter | ({"args": [script]} if script else {})]
    labels = {D + "sandbox-validator": "paused-for-vgpu-change", "nvidia.com/vgpu.config.state": "pending"}
    result = audit(node("a", labels), pod)
    assert found(result) == ({"pause-abandoned": ("fault", ["a"])} if deadlocked else {})
    assert ("waits for sandbox-validator" in result.stdout) == deadlocked


@pytest.mark.parametrize(
    ("others", "flags"),
    [([], []), ([cluster_policy({})], []), ([OPERATOR], ["--operator-namespace", "gpu-operater"])],
)
def test_without_the_operators_pods_an_owner_is_unknown(others, flags):
    result = audit(node("a", DRIVER), *others, flags=flags)
    assert (result.exit_code, found(result)) == (0, {"pause-owner-unknown": ("warning", ["a"])})
    assert "whether pauses are abandoned" in json.loads(result.stdout)["notChecked"][0]


def test_config_names_need_their_config_maps():
    nodes = node("a", {MIG: "typo"}), node("b", {"nvidia.com/vgpu.config": "typo"})
    blind = audit(*nodes)
    assert (blind.exit_code, found(blind)) == (0, {})
    assert json.loads(blind.stdout)["notChecked"][0].startswith("the names in nvidia.com/mig.config: ")
    maps = mig_config_map("a-mig-config"), vgpu_config_map("default-vgpu-devices-config", "A10-4Q")
    assert found(audit(*nodes, *maps)) == {"unknown-config": ("fault", ["a", "b"])}


def test_a_name_that_may_be_right_is_not_cured_with_another():
    result = audit(node("a", {MIG: "all-1g.18gb"}), mig_config_map("default-mig-parted-config"))
    assert found(result) == {"unknown-config": ("warning", ["a"])}
    assert commands(result) == ["kubectl get configmaps -n gpu-operator"]


def test_node_pool_templates_and_requirements():
    choice = {"key": "nvidia.com/gpu.workload.config", "operator": "In", "values": ["container", "vgpu"]}
    result = audit(
        node_pool("labels", {D + "driver": "no"}),
        node_pool("requirements", {}, choice),
        node_pool("excluded", {}, choice | {"operator": "NotIn"}),
        node_pool("paused", DRIVER),
        node_pool("not-karpenter", {D + "driver": "no"}) | {"apiVersion": "hypershift.openshift.io/v1beta1"},
    )
    assert found(result) == {
        "deploy-near-miss": ("fault", ["labels"]),
        "pause-abandoned": ("fault", ["paused"]),
        "unknown-value": ("fault", ["requirements"]),
    }
    assert json.loads(result.stdout)["checked"] == {"nodes": 0, "nodePools": 4}


def test_the_agents_conditions_and_absence():
    ready = condition("Ready", "True", minute=20)
    result = audit(
        node(
            "fine",
            {},
            ready,
            condition("GPUHealthy", "True", minute=6),
            condition("GPUOperandsStuck", "False"),
        ),
        node("broken", {}, condition("GPUHealthy", "False", "GPU 3 is lost", 20)),
        node("starting", {}, condition("GPUHealthy", "Unknown", "no driver yet", 20)),
        node("stuck", {D + "dcgm": MIG_PAUSE}, condition("GPUOperandsStuck", "True", "for 30 minutes", 20)),
        manager_pod("nvidia-mig-manager", "stuck"),
        node("silent", {}, condition("GPUHealthy", "True", minute=4)),
        node("missing"),
    )
    assert found(result) == {
        "gpu-unhealthy": ("fault", ["broken", "starting"]),
        "operands-stuck": ("fault", ["stuck"]),
        "agent-missing": ("warning", ["missing"]),
        "agent-silent": ("warning", ["silent"]),
    }
    report = json.loads(result.stdout)
    assert (report["faults"], report["notChecked"]) == (2, [])
    assert "GPU 3 is lost" in result.stdout


def test_a_long_driver_upgrade_is_only_a_warning():
    stuck = node("a", DRIVER, condition("Ready", "True"), condition("GPUOperandsStuck", "True"))
    assert found(audit(stuck, manager_pod("nvidia-driver", "a"))) == {"operands-stuck": ("warning", ["a"])}


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ("warn", {"deploy-near-miss": ("warning", ["a"])}),
        ("off", {}),
        ("enforce", {"deploy-near-miss": ("fault", ["a"])}),
    ],
)
def test_the_configs_actions_apply_but_not_its_trial(tmp_path, rules, expected):
    (tmp_path / "config").write_text(f"trial: true\nrules: {{deploy-near-miss: {rules}}}")
    assert found(audit(node("a", {D + "dcgm": "no"}), flags=["--config", tmp_path / "config"])) == expected


def test_the_table_groups_nodes_and_says_what_it_leaves_out():
    nodes = [node(f"gpu-{number:02}", {D + "dcgm": "no"}) for number in range(12)]
    text = gpuwarden("audit", "-f", "-", stdin=kubectl_list(*nodes)).stdout
    assert len(re.findall(r"deploy-near-miss +fault +gpu-00 ", text)) == 1
    for words in (
        "gpu-09",
        "and 2 more (-o json)",
        "Not checked",
        "12 nodes checked: 1 fault, 0 warnings.",
    ):
        assert words in text


@pytest.mark.parametrize("command", ["audit", "explain"])
def test_at_80_columns_names_and_commands_stay_whole(command):
    name = "ip-10-0-113-17.ap-southeast-2.compute.internal"
    saved = kubectl_list(node(name, {"nvidia.com/gpu.present": "false", D + "dcgm": "no"}))
    text = gpuwarden(command, *[name] * (command == "explain"), "-f", "-", stdin=saved, columns=80).stdout
    prose = [line for line in text.splitlines() if "kubectl" not in line]
    assert max(map(len, prose)) <= 80
    assert {name, "nvidia.com/gpu.deploy.dcgm", "leftover-deploy-labels"} <= set(
        re.findall(r"[\w./-]+", " ".join(prose))
    )
    assert f" kubectl label node {name} --overwrite {D}dcgm=false\n" in text


@pytest.mark.parametrize("command", [["audit"], ["explain", "[red]a; ls"]])
def test_text_stays_text(command):
    odd = node("[red]a; ls", {D + "dcgm": "no"}, condition("GPUHealthy", "False", "\x1b[2J[/bold]"))
    text = gpuwarden(*command, "-f", "-", stdin=kubectl_list(odd)).stdout
    assert "\\x1b[2J[/bold]" in text
    assert "kubectl label node '[red]a; ls' --overwrite" in text


@pytest.mark.parametrize(
    "labels", [CC | {"nvidia.com/cc.mode.state": "on"}, {D + "dcgm": "paused-for-cc-mode-change"}]
)
def test_one_read_never_proves_that_the_cc_manager_has_finished(labels):
    manager = manager_pod("nvidia-cc-manager", "a")
    result = audit(node("a", labels), manager)
    assert (result.exit_code, found(result)) == (0, {"pause-maybe-abandoned": ("warning", ["a"])})
    assert "may be abandoned" in result.stdout


def test_explain():
    labels = {
        D + "dcgm-exporter": "false",
        D + "driver": "pre-installed",
        D + "client": "",
        D + "device-plugin": MIG_PAUSE,
        D + "operator-validator": "false",
        MIG: "all-1g.10gb",
        MIG_STATE: "pending",
        "nvidia.com/gpu-driver-upgrade-state": "upgrade-required",
    }
    toolkit = manager_pod("nvidia-container-toolkit", "a") | {"status": {"phase": "Running"}}
    toolkit["spec"]["nodeSelector"] = {D + "container-toolkit": "true"}
    conditions = condition("GPUHealthy", "True", "8 GPUs"), condition("GPUOperandsStuck", "False", "none")
    objects = (
        node("a", labels, *conditions),
        cluster_policy({"dcgm": {"enabled": False}, "nodeStatusExporter": {"enabled": True}}),
        toolkit,
    )
    result = gpuwarden("explain", "a", "-f", "-", stdin=kubectl_list(*objects))
    assert result.exit_code == 0
    text = re.sub(" +", " ", result.stdout)
    for words in (
        'driver off its label is "pre-installed"',
        'container-toolkit on its label is "true"; pod nvidia-container-toolkit-',
        'node-status-exporter no pod its label is "true"; it has no pod here',
        'device-plugin paused held by the MIG manager, over the setting "true"',
        "gpu-feature-discovery waiting it needs a file from operator-validator",
        'dcgm off its label is "true", but ClusterPolicy has dcgm.enabled false',
        'dcgm-exporter off its label is "false"',
        "14 more operands do not apply to this node",
        "Its owner, the MIG manager, is gone",
        'nvidia.com/mig.config: desired "all-1g.10gb", state "pending"',
        "queued until an upgrade slot is free",
        "GPUHealthy is True: 8 GPUs",
        "GPUOperandsStuck is False: none",
        "[agent-silent]",
        "\n gpuwarden unpause a\n",
        f"\n kubectl label node a --overwrite {D}operator-validator=true\n",
    ):
        assert words in text
