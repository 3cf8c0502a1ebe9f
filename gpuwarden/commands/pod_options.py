"""How `explain` is told of a pod, in kubectl's way."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import click

from gpuwarden.commands.fleet_options import COULD_NOT_LOOK, target_in
from gpuwarden.commands.options import checked_name
from gpuwarden.commands.progress import progress_line
from gpuwarden.fleet.cures import Cures
from gpuwarden.fleet.stuck_pod.case import PodCase
from gpuwarden.sources.cluster import ClusterSource
from gpuwarden.sources.default_namespace import default_namespace
from gpuwarden.sources.pod_reader import NoSuchPodError, PodReader
from gpuwarden.sources.reader import FleetReader
from gpuwarden.sources.target import ClusterTarget
from kubeio.commands import CommandError
from kubeio.logs import shorten


class NamedPod(NamedTuple):
    name: str
    namespace: str | None
    target: ClusterTarget
    operator_namespace: str | None


def pod_options(command: Callable[..., None]) -> Callable[..., None]:
    """Goes above `reader_options`, and turns a `subject` of the form pod/NAME into a `NamedPod`.

    Whoever types `--namespace` after a pod means the pod's, so it is then not passed on as gpuwarden's.
    """

    @click.option(
        "-n",
        "pod_namespace",
        callback=checked_name,
        metavar="NAME",
        help="The pod's namespace. Default: that of the kubeconfig's context.",
    )
    @wraps(command)
    def with_pod(subject: str, pod_namespace: str | None, own_namespace: str | None, **others: Any) -> None:
        kind, slash, name = subject.partition("/")
        if not slash or kind.lower() not in ("pod", "pods", "po"):
            if pod_namespace:
                raise CommandError(f"-n is for a pod: write pod/NAME, not {shorten(subject)}", COULD_NOT_LOOK)
            return command(subject=subject, own_namespace=own_namespace, **others)
        if pod_namespace and own_namespace and pod_namespace != own_namespace:
            raise CommandError("-n and --namespace both name the pod's namespace; give one", COULD_NOT_LOOK)
        pod = NamedPod(name, pod_namespace or own_namespace, target_in(others), others["namespace"])
        return command(subject=pod, own_namespace=None, **others)

    return with_pod


def read_pod(reader: FleetReader, pod: NamedPod) -> PodCase:
    namespace = pod.namespace
    if namespace is None and isinstance(reader.source, ClusterSource):
        namespace = default_namespace(pod.target.kubeconfig, reader.source.client.context)
    cures = Cures(pod.operator_namespace or "", pod.target.flags, pod.operator_namespace)
    with progress_line() as show:
        reader.lists.progress = lambda plural, count: show("Read", count, plural)
        try:
            return PodReader(reader, cures).case(pod.name, namespace)
        except NoSuchPodError as error:
            raise CommandError(error, COULD_NOT_LOOK) from error
