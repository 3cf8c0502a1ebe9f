"""`gpuwarden-agent validate`, with the variables of NVIDIA's `plugin-validation` container."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from kubeio.client import Client
from kubeio.commands import CommandError
from kubeio.impersonation import Impersonation
from kubeio.logs import configure_logging
from kubeio.request_options import request_options
from nodeagent.operand import TERMINATED, Seconds, exit_on_sigterm, variable
from nodeagent.validation.plugin_state import Plugin
from nodeagent.validation.validator import ValidationError, Validator
from nodeagent.validation.workload import ValidationPod

log = logging.getLogger(__name__)


@click.command()
@variable("COMPONENT", type=click.Choice(["plugin"]), default="plugin", help="What to validate.")
@variable("NODE_NAME", required=True, help="The node to follow.")
@variable("KUBECONFIG", help="The kubeconfig. Without one, the pod's service account is used.")
@request_options
@variable("OUTPUT_DIR", default="/run/nvidia/validations", help="Where plugin-ready is written.")
@variable("WAIT_SECONDS", type=Seconds(), default=150, help="How long to wait for a GPU resource.")
@variable("WITH_WORKLOAD", type=bool, default=False, help="Also run vectorAdd in a pod with one GPU.")
@variable("OPERATOR_NAMESPACE", "--namespace", help="That pod's namespace.")
@variable("VALIDATOR_IMAGE", help="Its image.")
@variable("VALIDATOR_IMAGE_PULL_POLICY", default="IfNotPresent", help="Its pull policy.")
@variable("VALIDATOR_IMAGE_PULL_SECRETS", default="", help="Its pull secrets, separated by commas.")
@variable("VALIDATOR_RUNTIME_CLASS", help="Its runtime class.")
@variable("WORKLOAD_WAIT_SECONDS", type=Seconds(), default=300, help="How long to wait for it to finish.")
def validate(
    component: str,
    node_name: str,
    kubeconfig: str | None,
    as_user: str,
    as_groups: tuple[str, ...],
    request_timeout: float | None,
    output_dir: str,
    wait_seconds: float,
    with_workload: bool,
    namespace: str | None,
    validator_image: str | None,
    validator_image_pull_policy: str,
    validator_image_pull_secrets: str,
    validator_runtime_class: str | None,
    workload_wait_seconds: float,
) -> None:
    """Wait until the device plugin offers a GPU, unless it is turned off on this node."""
    exit_on_sigterm(TERMINATED)
    configure_logging()
    ready_file = Path(output_dir, f"{component}-ready")
    with _file_errors(f"remove {ready_file}"):
        ready_file.unlink(missing_ok=True)

    workload = None
    if with_workload:
        if not namespace or not validator_image:
            raise click.UsageError("WITH_WORKLOAD=true needs OPERATOR_NAMESPACE and VALIDATOR_IMAGE")
        secrets = validator_image_pull_secrets.replace(",", " ").split()
        workload = ValidationPod(
            namespace,
            node_name,
            validator_image,
            validator_image_pull_policy,
            secrets,
            validator_runtime_class,
        )

    client = Client(kubeconfig, acting=Impersonation(as_user, as_groups), limit=request_timeout)
    validator = Validator(client, node_name)
    try:
        state = validator.wait_for_plugin(wait_seconds, needs_allocatable=with_workload)
        if workload and state.plugin is Plugin.READY:
            state = validator.run_workload(workload, state.resource, workload_wait_seconds)
    except ValidationError as error:
        raise CommandError(error, 1) from error

    if state.plugin is Plugin.OFF:
        log.info(f"nothing to validate: {state.reason}")
        return
    with _file_errors(f"write {ready_file}"):
        ready_file.parent.mkdir(parents=True, exist_ok=True)
        ready_file.touch()
    log.info(f"the device plugin is ready: {state.reason}", extra={"file": str(ready_file)})


@contextmanager
def _file_errors(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(f"cannot {action}: {error.strerror}", 1) from error
