"""The values of `nvidia.com/gpu-driver-upgrade-state`."""

UPGRADE_REQUIRED = "upgrade-required"
UPGRADE_DONE = "upgrade-done"
UPGRADE_FAILED = "upgrade-failed"
WAITS_FOR_JOBS = "wait-for-jobs-required"
DRAINS = "drain-required"
STATES_OF_EMPTYING = (WAITS_FOR_JOBS, "pod-deletion-required", DRAINS)

UPGRADE_STATES = (
    UPGRADE_REQUIRED,
    "cordon-required",
    *STATES_OF_EMPTYING,
    "node-maintenance-required",
    "post-maintenance-required",
    "pod-restart-required",
    "validation-required",
    "uncordon-required",
    UPGRADE_DONE,
    UPGRADE_FAILED,
)

# Where the operator can start an upgrade from, after a fresh read. "" stands for an absent label too.
STATES_BEFORE_UPGRADE = ("", UPGRADE_DONE, "node-maintenance-required")

# A node in one of these holds an upgrade slot, and is expected to move on by itself.
STATES_UNDER_WAY = tuple(
    state for state in UPGRADE_STATES if state not in (UPGRADE_REQUIRED, UPGRADE_DONE, UPGRADE_FAILED)
)
SKIP_LABEL = "nvidia.com/gpu-driver-upgrade.skip"
