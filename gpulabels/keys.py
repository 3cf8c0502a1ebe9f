"""Label keys that more than one part of gpuwarden reads, and what makes a label value valid."""

import re
from collections.abc import Mapping

Labels = Mapping[str, str]

NVIDIA_PREFIX = "nvidia.com/"
DEPLOY_PREFIX = "nvidia.com/gpu.deploy."

ALLOCATION_MODE = "nvidia.com/gpu-operator.resource-allocation.mode"
CC_MODE = "nvidia.com/cc.mode"
CC_MODE_STATE = "nvidia.com/cc.mode.state"
GPU_COUNT = "nvidia.com/gpu.count"
GPU_MEMORY = "nvidia.com/gpu.memory"
GPU_PRESENT = "nvidia.com/gpu.present"
GPU_PRODUCT = "nvidia.com/gpu.product"
GPU_REPLICAS = "nvidia.com/gpu.replicas"
MIG_CAPABLE = "nvidia.com/mig.capable"
MIG_CONFIG = "nvidia.com/mig.config"
MIG_CONFIG_STATE = "nvidia.com/mig.config.state"
MIG_STRATEGY = "nvidia.com/mig.strategy"
PLUGIN_CONFIG = "nvidia.com/device-plugin.config"
UPGRADE_STATE = "nvidia.com/gpu-driver-upgrade-state"
VGPU_CONFIG = "nvidia.com/vgpu.config"
VGPU_CONFIG_STATE = "nvidia.com/vgpu.config.state"
WORKLOAD_CONFIG = "nvidia.com/gpu.workload.config"

DRA_OPERANDS = ("dra-driver", "dra-validator", "dcgm-dra", "dcgm-exporter-dra")

MAX_VALUE_LENGTH = 63
_VALUE = re.compile(r"([A-Za-z0-9]([A-Za-z0-9_.-]*[A-Za-z0-9])?)?")


def deploy_key(operand: str) -> str:
    return DEPLOY_PREFIX + operand


def is_deploy_key(key: str) -> bool:
    return key.startswith(DEPLOY_PREFIX)


def is_valid_value(value: str) -> bool:
    return len(value) <= MAX_VALUE_LENGTH and _VALUE.fullmatch(value) is not None


def number_in(labels: Labels, key: str) -> int:
    """0 for a label that is absent, or no number."""
    value = labels.get(key, "")
    return int(value) if value.isascii() and value.isdigit() and len(value) < 10 else 0
