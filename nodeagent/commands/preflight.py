"""`gpuwarden-agent preflight`, the first init container of a GPU pod."""

import logging
from pathlib import Path

import click

from kubeio.logs import configure_logging, printable
from nodeagent.operand import TERMINATED, Seconds, exit_on_sigterm, variable
from nodeagent.preflight.check import check
from nodeagent.preflight.outcome import PreflightResult

log = logging.getLogger(__name__)

GPU_FAILED = 42
_KUBELETS_FILE = Path("/dev/termination-log")
# The kubelet gives each container a share of 12 KiB, 4 KiB at most, and keeps only the end of a longer one.
_MESSAGE_BYTES = 1024


@click.command()
@variable(
    "GPUWARDEN_AGENT_URL",
    "--agent-url",
    default="http://gpuwarden-agent.gpuwarden.svc:9440",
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
    termination_log: str | None,
    pod_name: str | None,
    pod_namespace: str | None,
) -> None:
    """Exit with 42 if this node's agent knows of a failure that touches this pod, and with 0 otherwise."""
    exit_on_sigterm(TERMINATED)
    configure_logging()
    own_pod = (pod_namespace, pod_name) if pod_namespace and pod_name else None
    outcome = check(agent_url, node_name, wait_seconds, own_pod)
    if outcome.result is PreflightResult.HEALTHY:
        log.info(f"the GPUs are healthy: {outcome.message}")
    elif outcome.result is PreflightResult.FAILED:
        message = f"a GPU of {node_name or 'this node'} has failed: {outcome.message}"
        log.error(message)
        _leave_message(message, termination_log)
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


def _leave_message(message: str, path: str | None) -> None:
    if not path and not _KUBELETS_FILE.exists():  # Not in a pod.
        return
    text = printable(message).encode()[:_MESSAGE_BYTES].decode(errors="ignore")
    try:
        Path(path or _KUBELETS_FILE).write_text(text, encoding="utf-8")
    except OSError as error:
        log.warning("cannot write the termination message", extra={"cause": str(error)})
