"""What a node's writes cost through the API server, under each kind of admission.

All kinds are registered at once, each selecting a node of its own, so they take turns write by write.
"""

import copy
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import click

from dev.bench.opa import Opa
from dev.bench.real_size import real_size_labels, real_size_node
from dev.bench.stopwatch import show
from dev.chart import (
    PATIENT,
    POLICIES,
    REPAIR_POLICY,
    WEBHOOKS,
    WITH_REPAIR_POLICY,
    admission_objects,
    registered,
)
from dev.control_plane import MUTATING_POLICY_FLAGS, NODES, ControlPlane
from dev.races.writers import CONTAINER, MIG_CONFIG, driver_manager, operator
from dev.webhook import Webhook
from dev.writes import Answer, LabelPatch, account_client, heartbeat, write_labels
from kubeio.client import Client
from kubeio.objects import Json

PLUGIN = "nvidia.com/gpu.deploy.device-plugin"
DCGM = "nvidia.com/gpu.deploy.dcgm"
BARE, CHART, WITH_REPAIRS = "bare", "whole-chart", "with-repair-policy"
PAUSE, FILL_IN, STATUS = "a plain pause or resume", "the operator fills in a new node", "a status write"
PERSON = "a person's label write"

# Each is a multiple of the bare write.
_TARGETS = (
    (PAUSE, PAUSE, CHART, "at most 1.5, aim 1.2"),
    ("the same with the repair policy on", PAUSE, WITH_REPAIRS, "at most 1.7, aim 1.3"),
    (FILL_IN, FILL_IN, CHART, "at most 1.6, aim 1.3"),
    (STATUS, STATUS, CHART, "at most 1.25, aim 1.1"),
)


@dataclass(frozen=True)
class Write:
    send: Callable[[str, int], Answer]
    """Takes the node, and the number of the round."""
    prepare: Callable[[str], object] = lambda _: None
    """It is not timed."""


def limited_to(node: str, objects: list[Json]) -> list[Json]:
    limited = copy.deepcopy(objects)
    for each in limited:
        each["metadata"]["name"] += f"-{node}"
        spec = each.get("spec", {})
        if "policyName" in spec:
            spec["policyName"] += f"-{node}"
        for match in filter(None, [*each.get("webhooks", ()), spec.get("matchConstraints")]):
            match["objectSelector"] = {"matchLabels": {"variant": node}}
    return limited


def never_called(objects: list[Json]) -> list[Json]:
    """What the API server spends on these hooks and policies before it reads a condition."""
    idle = copy.deepcopy(objects)
    for each in idle:
        for match in (*each.get("webhooks", ()), each.get("spec", {})):
            if "matchConditions" in match:
                match["matchConditions"] = [{"name": "never", "expression": "false"}]
    return idle


def variants(plane: ControlPlane, webhook: Webhook, opa: Opa) -> dict[str, list[Json]]:
    hooks = admission_objects(plane, webhook.url, PATIENT)
    chart = hooks + admission_objects(plane, webhook.url, PATIENT, POLICIES)
    repairs = admission_objects(plane, webhook.url, WITH_REPAIR_POLICY, REPAIR_POLICY)
    # One validating webhook with no conditions, as OPA is usually registered.
    yardstick = copy.deepcopy(next(each for each in hooks if each["kind"] == WEBHOOKS[1]))
    del yardstick["webhooks"][0]["matchConditions"]
    yardstick["webhooks"][0]["clientConfig"]["url"] = opa.url
    return {
        BARE: [],
        "opa": [yardstick],
        "webhooks": hooks,
        CHART: chart,
        WITH_REPAIRS: chart + repairs,
        "chart-with-false-conditions": never_called(chart),
        "both-with-false-conditions": never_called(chart + repairs),
    }


def writes(plane: ControlPlane, nodes: list[str]) -> dict[str, Write]:
    """The operator's and the driver manager's patches are those of their models."""
    as_operator, as_manager = (account_client(plane, each) for each in ("gpu-operator", "nvidia-driver"))
    kubelets = {name: Client(str(plane.user(f"system:node:{name}", ["system:nodes"]))) for name in nodes}
    _, pause, _, resume = (step.patch(real_size_labels()) for step in driver_manager().steps)
    unlabelled: LabelPatch = dict.fromkeys([*CONTAINER, *pause, *resume, MIG_CONFIG])
    fill_in = operator(CONTAINER).steps[-1].patch({})
    return {
        PAUSE: Write(lambda node, n: write_labels(as_manager, node, resume if n % 2 else pause)),
        FILL_IN: Write(
            lambda node, _: write_labels(as_operator, node, fill_in),
            prepare=lambda node: write_labels(as_operator, node, unlabelled),
        ),
        STATUS: Write(lambda node, n: heartbeat(kubelets[node], node, n)),
        PERSON: Write(lambda node, n: write_labels(plane.admin, node, {DCGM: "true" if n % 2 else "false"})),
    }


@contextmanager
def admitting(plane: ControlPlane, kinds: Mapping[str, list[Json]]) -> Iterator[None]:
    for name in kinds:
        node = real_size_node(name)
        node["metadata"]["labels"]["variant"] = name
        plane.admin.create(NODES, node)
    with registered(plane, [each for name in kinds for each in limited_to(name, kinds[name])]):
        yield


def check_that_each_enforces(plane: ControlPlane) -> None:
    as_operator, as_manager = (account_client(plane, each) for each in ("gpu-operator", "nvidia-driver"))
    stale = {PLUGIN: "stale"}
    found = [
        *(write_labels(as_operator, node, stale).status for node in ("opa", "webhooks", CHART, WITH_REPAIRS)),
        write_labels(plane.admin, CHART, {PLUGIN: "False"}).status,
        *(len(write_labels(as_manager, node, stale).warnings) for node in (CHART, WITH_REPAIRS)),
    ]
    if found != [409, 409, 409, 409, 403, 1, 1]:
        raise RuntimeError(f"not everything enforces: {found}")


def measure(
    write: Write, nodes: list[str], rounds: int, clock: Callable[[], float] = time.perf_counter
) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = defaultdict(list)
    chance = random.Random(1)
    for number in range(rounds):
        for node in nodes:
            write.prepare(node)
        for node in chance.sample(nodes, len(nodes)):
            started = clock()
            answer = write.send(node, number)
            seconds[node].append(clock() - started)
            if answer.status != 200:
                raise RuntimeError(f"on {node}: {answer}")
    return seconds


def report(seconds: Mapping[str, Mapping[str, list[float]]]) -> None:
    medians = {
        what: {name: statistics.median(times) * 1000 for name, times in samples.items()}
        for what, samples in seconds.items()
    }
    for what, by_kind in medians.items():
        print(what)
        for name, median in sorted(by_kind.items(), key=lambda each: each[1]):
            p99 = statistics.quantiles(seconds[what][name], n=100)[98] * 1000
            ratio = median / by_kind[BARE]
            print(f"  {name:<30} median {median:5.2f} ms, {ratio:.2f} of bare, p99 {p99:.1f} ms")
    for title, what, kind, target in _TARGETS:
        show(title, f"{medians[what][kind] / medians[what][BARE]:.2f} times the bare write", target)
    against_opa = medians[PERSON]["webhooks"] / medians[PERSON]["opa"]
    show(f"{PERSON}, webhooks against OPA", f"{against_opa:.2f}", "at most 1.1")


@click.command()
@click.option("--rounds", type=click.IntRange(2), default=600, show_default=True)
def main(rounds: int) -> None:
    with (
        ControlPlane(*MUTATING_POLICY_FLAGS) as plane,
        Webhook(plane.folder, plane.pki, kubeconfig=plane.kubeconfig) as webhook,
        Opa(plane) as opa,
    ):
        kinds = variants(plane, webhook, opa)
        with admitting(plane, kinds):
            check_that_each_enforces(plane)
            nodes = list(kinds)
            seconds = {what: measure(write, nodes, rounds) for what, write in writes(plane, nodes).items()}
    report(seconds)


if __name__ == "__main__":
    main()
