"""Rules on what a write does, which the labels that it leaves would not show."""

from collections.abc import Iterator

from gpuconfig.cluster_policy import ClusterPolicy, may_run, runs
from gpuconfig.rules import PolicyRule
from gpulabels import keys
from gpulabels.deploy import DeployValue, at_work, paused_keys
from gpulabels.keys import DEPLOY_PREFIX, deploy_key
from gpulabels.managers import MANAGERS
from gpulabels.operands import ALL_OPERANDS, WORKLOAD_OPERANDS, setting_of
from gpulabels.settings import MIG_DISABLED
from kubeio.logs import shorten, shown
from webhook.policy.flaws import Flaw, flaw
from webhook.policy.operands import validator_flaws
from webhook.review import LabelWrite

_KEY_OF = {operand: deploy_key(operand) for operand in WORKLOAD_OPERANDS}


def move_flaws(write: LabelWrite, policy: ClusterPolicy | None) -> Iterator[Flaw]:
    yield from _lifted_pauses(write)
    yield from _removed_layout(write, policy)
    refilled = _refilled(write, policy)
    yield from _switched_on_in_change(write, refilled, policy)
    yield from _stranded_on_return(write, refilled, policy)


def _refilled(write: LabelWrite, policy: ClusterPolicy | None) -> dict[str, str]:
    """The labels that the operator will set to `true`, because this write removes what kept them off."""
    live, sent = write.live, write.sent
    were_all_off = live.get(ALL_OPERANDS) == "false"
    return {
        key: "true"
        for operand, key in _KEY_OF.items()
        if not sent.get(key)
        and (were_all_off or setting_of(live, operand) not in ("", "true"))
        and may_run(operand, sent, policy)
        and (operand != "mig-manager" or sent.get(keys.MIG_CAPABLE) == "true")
    }


def _lifted_pauses(write: LabelWrite) -> Iterator[Flaw]:
    paused = {key: value for key, value in write.live.items() if "paused" in value}
    for pause, held in paused_keys(paused).items() if paused else ():
        values = {key: write.sent.get(key, "") for key in held}
        if lifted := [key for key, value in values.items() if pause not in value and _may_start(value)]:
            operands = shorten(", ".join(key.removeprefix(DEPLOY_PREFIX) for key in lifted), 100)
            problem = f"this lifts the {pause.owner}'s {pause} from {operands}"
            cure = "`gpuwarden unpause` checks first that it is no longer at work"
            yield flaw(PolicyRule.PAUSE_LIFTED, lifted[0], pause, problem, cure)


def _may_start(value: str) -> bool:
    """The operator fills in an empty label, and the other pauses will be lifted."""
    return value in ("true", "") or bool(DeployValue.parse(value).pauses)


def _switched_on_in_change(
    write: LabelWrite, refilled: keys.Labels, policy: ClusterPolicy | None
) -> Iterator[Flaw]:
    coming = {**write.sent, **refilled}
    switched_on = [
        key.removeprefix(DEPLOY_PREFIX)
        for key, value in coming.items()
        if value == "true" and write.live.get(key) != value and "paused" not in write.live.get(key, "")
    ]
    for pause in sorted(at_work(write.live)) if switched_on else ():
        has_stopped = write.live.get(MANAGERS[pause].state_key) in MANAGERS[pause].final_states
        awaited = [
            name for name in MANAGERS[pause].awaits if name in switched_on and runs(name, coming, policy)
        ]
        if awaited and not has_stopped:
            problem = (
                f"this starts {', '.join(awaited)} while the {pause.owner} may be waiting for that pod "
                "to go, which can stall its change"
            )
            cure = "switch it on after the change"
            yield flaw(PolicyRule.OPERAND_ON_IN_CHANGE, deploy_key(awaited[0]), pause, problem, cure)


def _stranded_on_return(
    write: LabelWrite, refilled: keys.Labels, policy: ClusterPolicy | None
) -> Iterator[Flaw]:
    """The operator fills in the labels of the operands that return, and keeps a validator's `false`."""
    if not refilled:
        return
    reported = {each.key for each in validator_flaws(write.sent, policy)}
    yield from (
        each for each in validator_flaws({**write.sent, **refilled}, policy) if each.key not in reported
    )


def _removed_layout(write: LabelWrite, policy: ClusterPolicy | None) -> Iterator[Flaw]:
    layout = write.live.get(keys.MIG_CONFIG, "")
    if layout in ("", MIG_DISABLED) or write.sent.get(keys.MIG_CONFIG):
        return
    is_refilled = policy is None or policy.default_config(keys.MIG_CONFIG) == MIG_DISABLED
    can_split = write.sent.get(keys.MIG_CAPABLE) != "false"
    if is_refilled and can_split and may_run("mig-manager", write.sent, policy):
        problem = (
            f"without {keys.MIG_CONFIG} the layout {shown(layout)} stays for now, but the operator "
            f"{'will' if policy else 'may'} write {MIG_DISABLED} at its next pass, as when a node joins, "
            "which wipes the layout under any jobs"
        )
        cure = f"keep the label, or drain the node and set it to {MIG_DISABLED}"
        yield flaw(PolicyRule.MIG_CONFIG_REMOVED, keys.MIG_CONFIG, layout, problem, cure)
