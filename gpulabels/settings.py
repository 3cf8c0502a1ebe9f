"""The `nvidia.com/*` labels that people set, and the values of those that have a closed set."""

from collections.abc import Mapping

from gpulabels import keys
from gpulabels.managers import MANAGERS
from gpulabels.operands import ALL_OPERANDS, OPERANDS, OPERANDS_OF
from gpulabels.upgrade import SKIP_LABEL, UPGRADE_STATES

MIG_DISABLED = "all-disabled"

CLOSED_SETS: Mapping[str, tuple[str, ...]] = {
    keys.WORKLOAD_CONFIG: tuple(OPERANDS_OF),
    keys.CC_MODE: ("on", "off", "devtools", "ppcie"),
    keys.UPGRADE_STATE: UPGRADE_STATES,
    keys.ALLOCATION_MODE: ("device-plugin", "dra"),
}

CONFIG_KEYS = (keys.MIG_CONFIG, keys.PLUGIN_CONFIG, keys.VGPU_CONFIG)
DEPLOY_KEYS = frozenset([ALL_OPERANDS, *map(keys.deploy_key, OPERANDS)])

# Where each manager reports on the config that a label asks for.
STATE_KEY_OF: Mapping[str, str] = {
    manager.config_key: manager.state_key for manager in MANAGERS.values() if manager.config_key
}

SETTABLE_KEYS = DEPLOY_KEYS | {
    *CLOSED_SETS,
    *CONFIG_KEYS,
    *STATE_KEY_OF.values(),
    keys.GPU_PRESENT,
    keys.MIG_CAPABLE,
    keys.MIG_STRATEGY,
    SKIP_LABEL,
}

# Written by NVIDIA's components, and only one letter away from a key above.
LOOKALIKE_KEYS = frozenset(["nvidia.com/vgpu.present"])
