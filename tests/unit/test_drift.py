"""What `audit` is told about a stored pod agrees with what the webhook would do to a new one."""

import msgspec

from dev.operand_pods import claiming_pod, gpu_pod, resource_claim, validator, vgpu_device_manager_pod
from gpuconfig.settings.config import Config
from gpuwarden.audit import injection_drift as drift
from webhook.inject.claims import finder_among
from webhook.inject.pod import Pod
from webhook.review import Object
from webhook.watches.limit_ranges import LimitRanges


def stored(pod, namespace="team"):
    return Pod.of(namespace, msgspec.json.decode(msgspec.json.encode(pod), type=Object))


def missed(pod, claims=()):
    return list(drift.missed(stored(pod), Config(), LimitRanges(), finder_among(claims, "team")))


def test_a_vgpu_validator_without_cluster_policys_variable_is_outdated():
    pod = vgpu_device_manager_pod()
    pod["spec"]["initContainers"] = [validator("vgpu-manager", RETRIES="5")]
    pod["metadata"]["annotations"] = {
        "gpuwarden.dev/injected": '{"version":1,"injections":["inject-vgpu-validator"]}'
    }

    def outdated(name, value, **configured):
        policy = {"validator": {"vgpuManager": {"env": [{"name": name, "value": value}]}}}
        config = Config.model_validate({"injection": {"vgpuValidatorEnv": configured}})
        return list(drift.outdated(stored(pod, "gpu-operator"), config, policy))

    assert outdated("RETRIES", "6") == ["inject-vgpu-validator lacks the configured RETRIES"]
    assert (
        outdated("RETRIES", "5") == outdated("RETRIES", "6", RETRIES="5") == outdated("WITH_WAIT", "no") == []
    )


def test_a_pod_with_an_affinity_of_its_day_has_missed_nothing():
    check = {"name": "gpuwarden-preflight", "command": ["gpuwarden-agent", "preflight"]}
    term = {"matchExpressions": [{"key": "gpuwarden.dev/failure", "operator": "NotIn", "values": ["a1"]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    assert (
        missed(gpu_pod(initContainers=[check], affinity={"nodeAffinity": required}, nodeName="gpu-1")) == []
    )


def test_a_dra_pod_has_missed_preflight_only_if_its_claim_is_known():
    pod = claiming_pod("ResourceClaim", "one")
    claim = resource_claim("ResourceClaim", "one", {"exactly": {"deviceClassName": "gpu.nvidia.com"}})
    assert missed(pod) == []
    assert missed(pod, [claim]) == ["inject-preflight is missing"]
