"""Which pods count as GPU pods, and how many failures one pod avoids."""

import json

import pytest
import yaml
from click.testing import CliRunner

from dev.operand_pods import claiming_pod, device_class, gpu_pod, pod_review, resource_claim
from dev.tools import ROOT
from gpuconfig.settings.config import Config
from gpuwarden.cli import main
from webhook.hooks import build_hooks
from webhook.review import parse_review

GPU = {"exactly": {"deviceClassName": "gpu.nvidia.com"}}
CONFIGURED = {"injection": {"gpuResources": ["volcano.sh/vgpu-number", "nvidia.com/gpu-*"]}}


@pytest.fixture
def check(tmp_path):
    def reports(*documents, config=None, namespace="team"):
        (tmp_path / "config").write_text(json.dumps(config or {}))
        flags = ["-o", "json", "-n", namespace, "--config", str(tmp_path / "config")]
        result = CliRunner().invoke(main, ["check", *flags], input=yaml.safe_dump_all(documents))
        assert result.exit_code == 0, result.output
        return json.loads("[" + result.stdout.replace("}\n{", "},{") + "]")

    return reports


def outcomes(reports):
    return [each["outcome"] for each in reports]


def asking(*names, **spec):
    return gpu_pod({"limits": dict.fromkeys(names, "1")}, **spec)


def test_more_resource_names(check):
    pods = [asking("volcano.sh/vgpu-number"), asking("nvidia.com/gpu-10gb"), asking("volcano-sh/vgpu-number")]
    assert outcomes(check(*pods)) == ["allowed"] * 3
    assert outcomes(check(*pods, config=CONFIGURED)) == ["injected", "injected", "allowed"]
    assert outcomes(check(gpu_pod({"limits": {"nvidia.com/gpu-10gb": 0}}), config=CONFIGURED)) == ["allowed"]


def test_no_pattern_makes_a_gpu_of_a_cpu(check):
    reports = check(asking("cpu"), asking("a.example/b"), config={"injection": {"gpuResources": ["*"]}})
    assert outcomes(reports) == ["allowed", "injected"]


@pytest.mark.parametrize(
    "pod",
    [
        asking("nvidia.com/gpu", schedulerName="hami-scheduler"),
        asking("nvidia.com/gpu", "nvidia.com/gpumem"),
        asking("nvidia.com/gpu", "nvidia.com/gpumem-percentage"),
        asking("nvidia.com/gpu", "nvidia.com/gpucores"),
    ],
)
def test_hamis_pods_are_skipped_with_a_warning(check, pod):
    (report,) = check(pod)
    assert (report["outcome"], report["patch"]) == ("warned", [])
    assert report["findings"][0]["message"].startswith("skipped: HAMi")


def test_another_scheduler_is_not_hamis(check):
    assert outcomes(check(asking("nvidia.com/gpu", schedulerName="chamisa"))) == ["injected"]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("preflight-in-hami-pod", ["warned"]),
        ("shared-gpu-pods-get-no-preflight", ["injected", "allowed", "injected"]),
    ],
)
def test_reported_pods(check, case, expected):
    file = ROOT.parent / "shared" / "cases" / "fleet" / f"{case}.yaml"
    if not file.exists():
        pytest.skip("no cases beside the checkout")
    assert outcomes(check(*yaml.safe_load_all(file.read_text()), config=CONFIGURED)) == expected


def test_check_resolves_claims_from_its_input(check):
    pod = claiming_pod("ResourceClaimTemplate", "one")
    template = resource_claim("ResourceClaimTemplate", "one", {"exactly": {"deviceClassName": "big"}})
    big = device_class("big", "device.driver == 'gpu.nvidia.com'")
    assert outcomes(check(pod, {"kind": "List", "items": [template, big]})) == ["injected"]
    (report,) = check(pod, template)
    assert report["findings"][0]["message"].endswith('the DeviceClass "big" is not in the input')
    template["metadata"]["namespace"] = "other"
    assert outcomes(check(pod, template, big)) == ["warned"]


def test_the_shapes_of_older_apis(check):
    claim = resource_claim("ResourceClaim", "one", {"deviceClassName": "gpu.nvidia.com"})
    pod = gpu_pod({}, resourceClaims=[{"name": "gpu", "source": {"resourceClaimName": "one"}}])
    assert outcomes(check(pod, claim)) == ["injected"]


@pytest.mark.parametrize("odd", [None, "x", 1, [], {"exactly": []}, {"firstAvailable": [None, "x"]}])
def test_a_damaged_request_costs_only_itself(check, odd):
    claim = resource_claim("ResourceClaim", "one", GPU)
    claim["spec"]["devices"]["requests"].insert(0, odd)
    assert outcomes(check(claiming_pod("ResourceClaim", "one"), claim)) == ["injected"]


def test_the_check_is_sized_by_the_container_that_has_the_gpu(check):
    pod = claiming_pod("ResourceClaim", "one")
    pod["spec"]["containers"][0]["resources"]["limits"] = {"memory": "8Gi"}
    sidecar = {"name": "net", "resources": {"limits": {"memory": "1Gi"}, "claims": [{"name": "nic"}]}}
    pod["spec"]["containers"].insert(0, sidecar)
    pod["spec"]["resourceClaims"].insert(0, {"name": "nic", "resourceClaimName": "unknown"})
    (report,) = check(pod, resource_claim("ResourceClaim", "one", GPU))
    assert report["patch"][0]["value"][0]["resources"] == {"limits": {"memory": "8Gi"}}


def test_an_operands_claim_brings_no_preflight_but_a_users_beside_it_does(check):
    users, operands = (claiming_pod("ResourceClaimTemplate", "one") for _ in range(2))
    operands["metadata"]["labels"]["pod-template-generation"] = "1"
    reports = check(
        users, operands, resource_claim("ResourceClaimTemplate", "one", GPU), namespace="gpu-operator"
    )
    assert outcomes(reports) == ["injected", "allowed"]


def test_the_affinity_can_be_turned_off():
    review = parse_review(json.dumps(pod_review(gpu_pod(), "team")).encode())
    for is_on, paths in [(True, ["/spec/affinity"]), (False, [])]:
        hook = build_hooks(Config.model_validate({"injection": {"avoidFailedNodes": is_on}}))["/mutate/pods"]
        assert [each["path"] for each in hook.judge(review).patch if "affinity" in each["path"]] == paths
