"""What a snapshot keeps of a pod, and of the template of a DaemonSet or a Deployment."""

from collections.abc import Collection
from typing import Any

import msgspec

from gpuconfig.writers import WriterTable
from gpulabels.preflight import WAIT_ANNOTATION
from gpuwarden.evidence.masking import MASK, end_of, masked, start_of
from gpuwarden.objects.failed_pod import Rejection, start_failure_of
from gpuwarden.objects.pod import OperandPod, Workload
from gpuwarden.objects.pod_status import MOST_OF_A_MESSAGE, NEVER_RAN, trouble_of
from gpuwarden.objects.roles import mounts_host
from gpuwarden.sources.snapshot.fields import Keep, entries, message, only, present
from gpuwarden.sources.snapshot.variables import OF_THE_PLUGIN, variables
from kubeio.objects import Json, container_statuses, controller_of, dig, listed
from webhook.inject import vgpu
from webhook.inject.pod import Container
from webhook.inject.preflight import AGENT_URL, PREFLIGHT_KEY
from webhook.inject.record import INJECTED_ANNOTATION
from webhook.inject.takeover import AGENT, SUBCOMMAND_OF

_ANNOTATIONS = (INJECTED_ANNOTATION, PREFLIGHT_KEY, WAIT_ANNOTATION, "kubernetes.io/config.mirror")
_VARIABLES = (*OF_THE_PLUGIN, AGENT_URL, "DEFAULT_CC_MODE", "DEFAULT_VGPU_CONFIG")
_COMPONENTS = ("plugin", vgpu.COMPONENT)
_TAKEN_OVER = ("config-manager", "nvidia-validator")
_PROGRAMS = (AGENT, *_TAKEN_OVER, "mps-control-daemon", "vectorAdd")
_AWAITED = "vgpu-manager-ready"
# The checks look for these anywhere in a command.
_MARKS = ("config-manager", _AWAITED, f"/{_AWAITED}")
_HOOKS = ("startupProbe", "livenessProbe", "readinessProbe", "lifecycle")
_USUAL_MESSAGE_PATH = "/dev/termination-log"

OWNERS = only("apiVersion kind name controller")
EXPRESSIONS = only("key operator values")
_AFFINITY = only(
    nodeAffinity=only(
        requiredDuringSchedulingIgnoredDuringExecution=only(
            nodeSelectorTerms=only(matchExpressions=EXPRESSIONS, matchFields=EXPRESSIONS)
        )
    )
)
_RESOURCES = only(requests=entries(), limits=entries(), claims=only("name"))
_SECURITY = only("privileged runAsUser runAsNonRoot")
_CLAIM_NAMES = "resourceClaimName resourceClaimTemplateName"
_OF_ANY_CONTAINER = only("name", resources=_RESOURCES, securityContext=_SECURITY)
_METADATA = only(
    "name namespace uid creationTimestamp deletionTimestamp",
    labels=entries(),
    annotations=entries(_ANNOTATIONS.__contains__),
    ownerReferences=OWNERS,
)


def _host_volumes(volumes: Any) -> Any:
    of_the_stack = [each for each in listed(volumes) if mounts_host({"volumes": [each]})]
    return only("name", hostPath=only("path"))(of_the_stack) or None


POD_TEMPLATE = only(
    nodeSelector=entries(),
    affinity=_AFFINITY,
    tolerations=only("key operator value effect"),
    containers=_OF_ANY_CONTAINER,
    initContainers=_OF_ANY_CONTAINER,
    volumes=_host_volumes,
)


def pod_keeper(writers: WriterTable, vgpu_variables: Collection[str], *, with_logs: bool) -> Keep:
    """`vgpu_variables` are the names of those that the vGPU validator should have."""

    def containers(found: Any) -> list[Json]:
        return [_container(each, vgpu_variables) for each in listed(found)]

    spec = only(
        "nodeName serviceAccountName runtimeClassName schedulerName hostNetwork dnsPolicy "
        "automountServiceAccountToken",
        nodeSelector=entries(),
        affinity=_AFFINITY,
        os=only("name"),
        resources=_RESOURCES,
        securityContext=_SECURITY,
        resourceClaims=only(f"name {_CLAIM_NAMES}", source=only(_CLAIM_NAMES)),
        containers=containers,
        initContainers=containers,
        volumes=_host_volumes,
    )

    def keep(pod: Json) -> Json:
        kept: Json = only(metadata=_METADATA, spec=spec)(pod)
        return kept | {"status": _status(pod, writers, with_logs)}

    return keep


def has_events_read(pod: Json, writers: WriterTable) -> bool:
    workload = Workload.of(pod)
    return bool(workload and workload.unstarted_since) or _is_broken_part(pod, writers)


def _is_broken_part(pod: Json, writers: WriterTable) -> bool:
    if not trouble_of(pod):
        return False
    record = OperandPod.of(pod, writers)
    return bool(record.part or record.pause)


def _container(found: Json, vgpu_variables: Collection[str]) -> Json:
    words = {key: [word or "" for word in listed(found, key)] for key in ("command", "args")}
    container = msgspec.convert(words, Container)
    program = container.runs[0] if container.runs else ""
    components = [
        each if each.get("value") in _COMPONENTS else each | {"value": MASK}
        for each in variables(found.get("env"), ["COMPONENT"] * (program == "nvidia-validator"))
    ] or [each for each in variables(found.get("env"), ["COMPONENT"]) if each.get("value") == "plugin"]
    is_vgpu_validator = program == "nvidia-validator" and any(
        each["value"] == vgpu.COMPONENT for each in components
    )
    names = (*_VARIABLES, *(vgpu_variables if is_vgpu_validator else ()))
    is_image_read = program == AGENT or "vgpu-device-manager" in str(found.get("image"))
    kept: Json = _OF_ANY_CONTAINER(found) | _command(container)
    if program in _TAKEN_OVER:
        kept |= {hook: {"isSet": True} for hook in _HOOKS if found.get(hook)}
    if _AWAITED in (container.script or ""):
        kept["volumeMounts"] = only("name mountPath")(listed(found, "volumeMounts"))
    env = [*components, *variables(found.get("env"), names)]
    return kept | present({"image": found.get("image") if is_image_read else None, "env": env or None})


def _command(container: Container) -> Json:
    """A command that is read as the real one is, with no word in it that the checks do not look for."""
    if container.script and _AWAITED in container.script:  # The whole script is compared to a known one.
        return {"command": ["sh", "-c", masked(container.script)]}
    whole = " ".join((*container.command, *container.args))
    program, *arguments = container.runs or [""]
    if program not in _PROGRAMS:
        return present({"args": [mark for mark in _MARKS if mark in whole] or None})
    words = [program, *(_argument(program, each) for each in arguments)]
    return {"command": words + [mark for mark in _MARKS if mark in whole and arguments and mark != program]}


def _argument(program: str, word: str) -> str:
    if program == AGENT and word in SUBCOMMAND_OF.values():
        return word
    return word.partition("=")[0] if program in _TAKEN_OVER and word.startswith("-") else MASK


def _ends_of_logs(pod: Json) -> set[str]:
    """The messages that the kubelet may have taken from a container's log."""
    tailed = {
        dig(each, "name")
        for kind in ("initContainers", "containers")
        for each in listed(pod, "spec", kind)
        if dig(each, "terminationMessagePolicy") == "FallbackToLogsOnError"
        or dig(each, "terminationMessagePath") not in (None, _USUAL_MESSAGE_PATH)
    }
    statuses = (each for each in container_statuses(pod) if dig(each, "name") in tailed)
    ends = (dig(each, state, "terminated") for each in statuses for state in ("state", "lastState"))
    return {str(dig(end, "message")) for end in ends if end and dig(end, "reason") not in NEVER_RAN}


def _may_be_a_job(pod: Json, writers: WriterTable) -> bool:
    """A job too can select a deploy label."""
    return dig(controller_of(pod), "kind") != "DaemonSet" and OperandPod.of(pod, writers).role is None


def _status(pod: Json, writers: WriterTable, with_logs: bool) -> Json:
    """A message stays only if a finding would quote it."""
    rejection, is_broken_part = Rejection.of(pod), _is_broken_part(pod, writers)
    trouble = trouble_of(pod) if is_broken_part else None
    quoted = {start_failure_of(pod), rejection and rejection.message, trouble and trouble.message}
    may_hold_logs = with_logs and is_broken_part and not _may_be_a_job(pod, writers)
    withheld = set() if may_hold_logs else _ends_of_logs(pod)

    def if_quoted(text: Any) -> str | None:
        if str(text) in withheld:
            return None
        cuts = (cut(str(text), MOST_OF_A_MESSAGE) for cut in (start_of, end_of))
        return message(next((each for each in cuts if each and each in quoted), None))

    def conditions(found: Any) -> Any:
        read = [each for each in listed(found) if each.get("type") in ("Ready", "PodScheduled")]
        said = {"message": message} if is_broken_part else {}
        return only("type status reason lastTransitionTime", **said)(read)

    state = only(
        waiting=only("reason", message=if_quoted),
        running=only("startedAt"),
        terminated=only("exitCode reason startedAt finishedAt", message=if_quoted),
    )
    statuses = only("name ready restartCount", state=state, lastState=state)
    kept: Json = only(
        "phase reason startTime",
        message=if_quoted,
        conditions=conditions,
        containerStatuses=statuses,
        initContainerStatuses=statuses,
        extendedResourceClaimStatus=only("resourceClaimName"),
    )(pod.get("status") or {})
    return kept
