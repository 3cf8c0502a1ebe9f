"""A write that breaks each rule and no other. A test sends each one to the webhook's rules."""

from typing import NamedTuple

from gpuconfig.outcomes import Rule
from gpuconfig.rules import GuardRule, PolicyRule


class Example(NamedTuple):
    """Labels are as for `kubectl label`, without the prefix `nvidia.com/`."""

    before: str
    write: str
    account: str = ""
    """A service account in the operator's namespace. Without one, a person writes."""


EXAMPLES: dict[Rule, Example] = {
    GuardRule.OPERATOR_OVERWRITE: Example("gpu.deploy.dcgm=false", "gpu.deploy.dcgm=true", "gpu-operator"),
    GuardRule.OPERATOR_UPGRADE: Example(
        "gpu-driver-upgrade-state=drain-required", "gpu-driver-upgrade-state=upgrade-required", "gpu-operator"
    ),
    GuardRule.OPERATOR_OPT_OUT: Example("gpu.deploy.dcgm=false", "gpu.deploy.dcgm-", "gpu-operator"),
    GuardRule.MANAGER_OPT_OUT: Example("gpu.deploy.dcgm=false", "gpu.deploy.dcgm=true", "nvidia-mig-manager"),
    GuardRule.MANAGER_UNSET: Example("", "gpu.deploy.dcgm=true", "nvidia-driver"),
    GuardRule.MANAGER_OWN_PAUSE: Example(
        "gpu.deploy.dcgm=paused-for-driver-upgrade", "gpu.deploy.dcgm=true", "nvidia-mig-manager"
    ),
    PolicyRule.DEPLOY_NEAR_MISS: Example("", "gpu.deploy.dcgm=False"),
    PolicyRule.DEPLOY_CUSTOM_VALUE: Example("", "gpu.deploy.dcgm=later"),
    PolicyRule.UNKNOWN_VALUE: Example("", "gpu.workload.config=vgpu"),
    PolicyRule.UNKNOWN_CONFIG: Example("", "mig.config=all-1g.10g"),
    PolicyRule.MIG_NOT_CAPABLE: Example("mig.capable=false", "mig.config=all-1g.10gb"),
    PolicyRule.MIG_STRATEGY: Example("", "mig.config=all-balanced"),
    PolicyRule.VALIDATOR_NEEDED: Example("gpu.deploy.dcgm=true", "gpu.deploy.operator-validator=false"),
    PolicyRule.PLUGIN_AND_DRA: Example("gpu.deploy.device-plugin=true", "gpu.deploy.dra-driver=true"),
    PolicyRule.WORKLOAD_MISMATCH: Example("gpu.workload.config=vm-vgpu", "gpu.deploy.dcgm=true"),
    PolicyRule.PAUSE_LIFTED: Example("gpu.deploy.dcgm=paused-for-mig-change", "gpu.deploy.dcgm=true"),
    PolicyRule.KEY_NEAR_MISS: Example("", "gpu.deploy.device_plugin=false"),
    PolicyRule.OPERAND_ON_IN_CHANGE: Example("mig.config.state=pending", "gpu.deploy.dcgm=true"),
}
