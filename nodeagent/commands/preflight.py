"""`gpuwarden-agent preflight`, the first init container of a GPU pod."""

import logging
import math
from functools import partial
from pathlib import Path

import click

from gpulabels.preflight import AGENT_URL, FAILURE_WAIT_VARIABLE, FOREVER, GPU_FAILED, is_wait
from kubeio.logs import configure_logging, printable
from nodeagent.operand import TERMINATED, Seconds, StateLog, exit_on_sigterm, variable
from nodeagent.preflight.check import ask_agent, check
from nodeagent.preflight.outcome import PreflightResult

log = logging.getLogger(__name__)

_KUBELETS_FILE = Path("/dev/termination-log")
# The kubelet gives each container a share of 12 KiB, 4 KiB at most, and keeps only the end of a longer one.
_MESSAGE_BYTES = 1024
_AFTER_EXIT = (
    f"Run it again: a Job whose podFailurePolicy ignores exit code {GPU_FAILED} does that without "
    "using a retry."
)


def _seconds(_: click.Context, __: click.Parameter, text: str) -> float:
    if not is_wait(text):
        raise click.BadParameter(f'{text!r} is neither "{FOREVER}" nor whole seconds, up to a week')
    return math.inf if text == FOREVER else int(text)


@click.command()
@variable(
    "GPUWARDEN_AGENT_URL",
    "--agent-url",
    default=AGENT_URL,
    help="A Service that leads to the agent on this node.",
)
@variable("NODE_NAME", help="This pod's node. A verdict on another node is ignored.")
@variable(
    "GPUWARDEN_WAIT_SECONDS",
    "--wait-seconds",
    type=Seconds(),
    default=60,
    help="How long to wait for GPUs that are not ready yet.",
)
@variable(
    FAILURE_WAIT_VARIABLE,
    "--failure-wait-seconds",
    default="0",
    callback=_seconds,
    help=f'How long to wait for a failure to clear before exiting with 42, or "{FOREVER}".',
)
@variable(
    "GPUWARDEN_TERMINATION_LOG",
    "--termination-log",
    help=f"The file for the termination message, if not {_KUBELETS_FILE}.",
)
@variable("POD_NAME", help="With its namespace, it lets a pod start whose own GPUs have not failed.")
@variable("POD_NAMESPACE", help="This pod's namespace.")
def preflight(
    agent_url: str,
    node_name: str | None,
    wait_seconds: float,
    failure_wait_seconds: float,
    termination_log: str | None,
    pod_name: str | None,
    pod_namespace: str | None,
) -> None:
    """Exit with 42 if a failure that touches this pod outlasts the wait for it, and with 0 otherwise."""
    exit_on_sigterm(TERMINATED)
    configure_logging()
    own_pod = (pod_namespace, pod_name) if pod_namespace and pod_name else None
    node, status = node_name or "this node", StateLog(logging.WARNING)
    outcome = check(
        partial(ask_agent, agent_url, node_name, own_pod),
        wait_seconds,
        failure_wait_seconds,
        lambda failure: status.report(_to_owner(node, failure, _while_waiting(failure_wait_seconds))),
    )
    if outcome.result is PreflightResult.HEALTHY:
        log.info(f"the GPUs are healthy: {outcome.message}")
    elif outcome.result is PreflightResult.FAILED:
        log.error(_to_owner(node, outcome.message, _AFTER_EXIT))
        room = _MESSAGE_BYTES - len(_to_owner(node, "", _AFTER_EXIT))
        _leave_message(_to_owner(node, _fitted(outcome.message, room), _AFTER_EXIT), termination_log)
        raise SystemExit(GPU_FAILED)
    else:
        how = (
            "on a failed node, as"
            if outcome.result is PreflightResult.SPARED
            else "without a check of the GPUs:"
        )
        message = f"passing {how} {outcome.message}"
        log.warning(message)
        _leave_message(message, termination_log)


def _to_owner(node: str, failure: str, what_now: str) -> str:
    return (
        f"a GPU of {node} has failed: {failure}. Your job is not to blame, and none of it has "
        f"run. {what_now} Tell your cluster's administrator which node it is."
    )


def _while_waiting(seconds: float) -> str:
    end = "" if seconds == math.inf else f", or fails with exit code {GPU_FAILED} after {seconds:g} s"
    return (
        f"This pod waits, and starts by itself when the failure clears{end}. To try another node, delete the "
        "pod, which a Job counts as one failure."
    )


def _fitted(message: str, size: int) -> str:
    return printable(message).encode()[:size].decode(errors="ignore")


def _leave_message(message: str, path: str | None) -> None:
    if not path and not _KUBELETS_FILE.exists():  # Not in a pod.
        return
    try:
        Path(path or _KUBELETS_FILE).write_text(_fitted(message, _MESSAGE_BYTES), encoding="utf-8")
    except OSError as error:
        log.warning("cannot write the termination message", extra={"cause": str(error)})
