"""Is everything of one release? A program may not understand the config or the policies of another."""

from collections import Counter
from collections.abc import Collection

from gpuwarden.doctor.results import CheckResult, Status
from gpuwarden.objects.kinds import PODS
from gpuwarden.sources.find_installation import OURS, Installation
from kubeio.errors import ApiError
from kubeio.objects import dig, listed
from webhook.probe import ProbeAnswer

VERSIONS = "versions"
_COMPONENT = "app.kubernetes.io/component"
_OUR_PODS = f"{OURS},{_COMPONENT} in (agent,controller,webhook)"
_ADVICE = "That is a mix, which is normal during a rollout. If it lasts, check the rollout and image.tag"


def check_versions(
    installation: Installation, chart: str, answers: Collection[ProbeAnswer]
) -> CheckResult | None:
    """A tag can be any word, so tags are compared with one another, and the chart with what answers."""
    answering = sorted({answer.version for answer in answers})
    parts = [f"the chart is {chart}"] if chart else []
    parts += [f"the webhook answers as {' and '.join(answering)}"] if answering else []
    try:
        pods = _pods_by_tag(installation)
    except ApiError as error:
        pods = Counter()
        parts.append(f"the pods could not be read: {error}")
    if pods:
        counts = (f"{count} {component} at {tag}" for (component, tag), count in sorted(pods.items()))
        parts.append(f"pods by image tag: {', '.join(counts)}")
    if not (message := "; ".join(parts)):
        return None
    if len({*answering, chart} - {""}) > 1 or len({tag for _, tag in pods}) > 1:
        return CheckResult(VERSIONS, Status.WARNING, f"{message}. {_ADVICE}")
    return CheckResult(VERSIONS, Status.OK if answering or pods else Status.SKIPPED, message)


def _pods_by_tag(installation: Installation) -> Counter[tuple[str, str]]:
    """A sidecar that something else has injected has another name than the component."""
    return Counter(
        (container["name"], _tag(container["image"]))
        for pod in installation.items(PODS, _OUR_PODS, "status.phase!=Succeeded,status.phase!=Failed")
        for container in listed(pod, "spec", "containers")
        if container["name"] == dig(pod, "metadata", "labels", _COMPONENT)
    )


def _tag(image: str) -> str:
    """With the start of its digest, if it has one. A mirror may have changed the rest of the name."""
    name, at, digest = image.rpartition("/")[2].partition("@")
    return (name.partition(":")[2] + at + digest[: len("sha256:") + 12]) or "latest"
