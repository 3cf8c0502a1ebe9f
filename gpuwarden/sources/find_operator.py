"""Finds the GPU Operator's namespace."""

from collections.abc import Callable, Iterator
from functools import partial

from gpuconfig.writers import WriterTable
from gpuwarden.fleet.cluster import OperatorPlace
from gpuwarden.objects.kinds import ACCOUNTS, DEPLOYMENTS, PODS, POLICIES, Resource, Source
from kubeio.errors import ApiError
from kubeio.objects import dig

OWN_SELECTORS = ("app=gpu-operator", "app.kubernetes.io/component=gpu-operator")
_USUAL_WRITERS = WriterTable("", {})
_ITS_OPERANDS = "app.kubernetes.io/managed-by=gpu-operator"


def find_operator(
    source: Source, given: str | None = None, table: WriterTable = _USUAL_WRITERS
) -> OperatorPlace:
    """Asks ClusterPolicy's status, then looks for the operator's Deployment, its pod and its operands.

    A namespace that is given needs a trace of the operator too. Taken on trust, a mistyped one would have
    no pods, and every pause would look abandoned.
    """
    clues: list[Callable[[], Iterator[object]]] = [
        partial(_reported, source),
        *(
            partial(_labelled, source, kind, given, each)
            for kind in (DEPLOYMENTS, PODS)
            for each in OWN_SELECTORS
        ),
        partial(_labelled, source, PODS, given, _ITS_OPERANDS),
    ]
    if given or not source.is_live:
        clues += [partial(_with_account, source, kind, given, table) for kind in (ACCOUNTS, PODS)]
    failures: list[ApiError] = []
    for clue in clues:
        try:
            found = sorted({each for each in clue() if each and isinstance(each, str)})
        except ApiError as error:  # Few people may list all of these.
            failures.append(error)
            continue
        if given in found or (not given and len(found) == 1):
            return OperatorPlace(given or found[0])
        if found and not given:
            several = f"the GPU Operator seems to be in {' and '.join(found)}"
            return OperatorPlace(None, f"{several}; choose with --operator-namespace")
    if outage := next((each for each in failures if each.status != 403), None):
        return OperatorPlace(None, f"the search for the GPU Operator failed: {outage}")
    if given:
        return OperatorPlace(None, f"the GPU Operator was not found in the namespace {given}")
    advice = "name its namespace with --operator-namespace" if source.is_live else "add its pods to the input"
    return OperatorPlace(None, f"the GPU Operator was not found; {advice}", source.is_live and not failures)


def _reported(source: Source) -> Iterator[object]:
    return (dig(each, "status", "namespace") for each in source.items(POLICIES))


def _labelled(source: Source, resource: Resource, namespace: str | None, selector: str) -> Iterator[object]:
    return (dig(each, "metadata", "namespace") for each in source.items(resource, namespace, labels=selector))


def _with_account(
    source: Source, resource: Resource, namespace: str | None, table: WriterTable
) -> Iterator[object]:
    field = ("spec", "serviceAccountName") if resource is PODS else ("metadata", "name")
    for each in source.items(resource, namespace):
        if table.of_account(str(dig(each, *field))):
            yield dig(each, "metadata", "namespace")
