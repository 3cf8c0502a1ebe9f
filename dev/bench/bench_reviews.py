"""What one review costs the webhook and OPA, sent straight to each over TLS, in turns.

The webhook keeps all its records. Each review is of another node, since repeats would be merged at less cost.
The nodes exist, and each replica has proven a review of each, as one has that has run for a while.
"""

import http.client
import json
import ssl
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import cycle, islice

from dev import operand_pods
from dev.bench.opa import Opa
from dev.bench.real_size import real_size_node
from dev.bench.stopwatch import show
from dev.control_plane import NODES, ControlPlane
from dev.processes import Process, wait_until
from dev.reviews import account_user, node_review
from dev.usage import cpu_seconds
from dev.webhook import Webhook
from kubeio.objects import Json

PLUGIN = "nvidia.com/gpu.deploy.device-plugin"
TURNS, REVIEWS_A_TURN = 8, 400
# Records are made just after a review, and their cost belongs to it.
RECORDING_SECONDS = 0.25
NODE_COUNT = 5000
OWNER = "/apis/apps/v1/namespaces/gpu-operator/daemonsets"


@dataclass
class Case:
    server: Process
    port: int
    route: str
    review: Json
    expected: str
    """In the answer, or the rule that is to be measured did not run."""
    spaced: bool = False
    """Each connection rests between reviews, as under a light load."""
    cpu: float = 0.0
    seconds: list[float] = field(default_factory=list)

    def take_turn(self, tls: ssl.SSLContext, nodes: Iterator[Json], reviews: int) -> None:
        template = json.dumps(self.review, separators=(",", ":")).encode()
        connections = [
            http.client.HTTPSConnection("127.0.0.1", self.port, context=tls)
            for _ in range(30 if self.spaced else 1)
        ]
        for connection in connections:
            connection.connect()
        self.cpu -= cpu_seconds(self.server.pid)
        for connection in islice(cycle(connections), reviews):
            if self.spaced:
                time.sleep(0.008)
            node = next(nodes)["metadata"]
            body = template.replace(b"NODE-NAME", node["name"].encode()).replace(
                b"NODE-UID", node["uid"].encode()
            )
            started = time.perf_counter()
            connection.request("POST", self.route, body, {"Content-Type": "application/json"})
            answer = connection.getresponse().read()
            self.seconds.append(time.perf_counter() - started)
            if self.expected.encode() not in answer:
                raise RuntimeError(f"expected {self.expected} from {self.route}, got {answer!r}")
        time.sleep(RECORDING_SECONDS)
        self.cpu += cpu_seconds(self.server.pid)
        for connection in connections:
            connection.close()

    @property
    def cpu_each(self) -> float:
        return self.cpu / len(self.seconds)

    def __str__(self) -> str:
        p99, rate = statistics.quantiles(self.seconds, n=100)[98], 1 / statistics.mean(self.seconds)
        return f"CPU {self.cpu_each * 1000:.2f} ms, p99 {p99 * 1000:.1f} ms, {rate:.0f}/s"


def write(user: str, live: str | None, sent: str, label_count: int = 130) -> Json:
    node = real_size_node("NODE-NAME", label_count)
    node["metadata"]["uid"], node["status"]["nodeInfo"] = "NODE-UID", {"machineID": "m"}
    labels = node["metadata"]["labels"] | {PLUGIN: live}
    return node_review(user, {key: value for key, value in labels.items() if value}, {PLUGIN: sent}, node)


def add_node(plane: ControlPlane, number: int) -> Json:
    node = {"metadata": {"name": f"gpu-{number}"}, "status": {"nodeInfo": {"machineID": "m"}}}
    return plane.admin.create(NODES, node)


def add_owner(plane: ControlPlane) -> Json:
    plane.ensure_account("gpu-operator")
    labels = {"app": "plugin"}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "a", "image": "a"}]}}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    uid = plane.admin.create(OWNER, {"metadata": {"name": "plugin"}, "spec": spec})["metadata"]["uid"]
    return {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "plugin", "uid": uid}


def cpu_of_a_first_review(replica: Webhook, nodes: Iterator[Json]) -> float:
    """With the read that proves it. A dry run leaves no Event."""
    review = write(account_user("gpu-operator"), "false", "true")
    review["request"]["dryRun"] = True
    cpu = cpu_seconds(replica.process.pid)
    Case(replica.process, replica.port, "/mutate/nodes", review, "409").take_turn(
        replica.tls, nodes, NODE_COUNT
    )
    wait_until(lambda: replica.metric("gpuwarden_reviews_total") == NODE_COUNT, "every proof", interval=1)
    return (cpu_seconds(replica.process.pid) - cpu) / NODE_COUNT


def plugin_pod(owner: Json, copies: int) -> Json:
    pod = operand_pods.device_plugin_pod()
    pod["metadata"]["ownerReferences"] = [owner]
    for kind in ("initContainers", "containers"):
        originals = pod["spec"][kind]
        pod["spec"][kind] = [
            each | {"name": f"{each['name']}-{n}"} for n in range(copies) for each in originals
        ]
    return operand_pods.pod_review(pod)


def cpu_of_an_event(replica: Webhook) -> float:
    """While a replica does nothing but work off its queue."""
    before = replica.metric("gpuwarden_events_total", result="sent")
    cpu = cpu_seconds(replica.process.pid)
    time.sleep(10)
    cpu = cpu_seconds(replica.process.pid) - cpu
    return cpu / (replica.metric("gpuwarden_events_total", result="sent") - before)


def main() -> None:
    operator, allowed = account_user("gpu-operator"), '"allowed":true'
    fresh, stale = write(operator, None, "true"), write(operator, "false", "true")
    with (
        ControlPlane() as plane,
        # One is always sending Events, which must not be charged to the reviews that make none.
        Webhook(plane.folder, plane.pki, kubeconfig=plane.kubeconfig, namespace="default") as quiet,
        Webhook(plane.folder, plane.pki, kubeconfig=plane.kubeconfig, namespace="default") as sending,
        Opa(plane) as opa,
    ):
        owner, nodes = add_owner(plane), cycle([add_node(plane, number) for number in range(NODE_COUNT)])
        first_cpu = max(cpu_of_a_first_review(replica, nodes) for replica in (quiet, sending))

        def ours(route: str, review: Json, expected: str) -> Case:
            replica = quiet if route == "/mutate/pods" or (route, expected) == (guard, allowed) else sending
            return Case(replica.process, replica.port, route, review, expected)

        guard, policy = "/mutate/nodes", "/validate/nodes"
        paused = write(account_user("nvidia-driver"), "paused-for-mig-change", "paused-for-driver-upgrade")
        cases = {
            "OPA, operator allowed": Case(opa.process, opa.port, "/", fresh, allowed),
            "OPA, operator denied": Case(opa.process, opa.port, "/", stale, '"code":409'),
            "operator allowed": ours(guard, fresh, allowed),
            "operator denied": ours(guard, stale, '"code":409'),
            "manager repaired": ours(guard, paused, '"patch"'),
            "person allowed": ours(policy, write("admin", "true", "false"), allowed),
            "person refused": ours(policy, write("admin", "true", "False"), '"allowed":false'),
            "pod injected": ours("/mutate/pods", plugin_pod(owner, 1), '"patch"'),
            "operator allowed, 10x labels": ours(guard, write(operator, None, "true", 1300), allowed),
            "person allowed, 10x labels": ours(policy, write("admin", "true", "false", 1300), allowed),
            "pod injected, 10x containers": ours("/mutate/pods", plugin_pod(owner, 10), '"patch"'),
        }
        for name in ("OPA, operator allowed", "operator allowed"):
            cases[f"{name}, spaced"] = replace(cases[name], spaced=True, seconds=[])
        for turn in range(TURNS + 1):
            for case in cases.values():
                case.take_turn(quiet.tls, nodes, REVIEWS_A_TURN)
                if turn == 0:  # The first turn only warms up.
                    case.cpu, case.seconds = 0.0, []
        event_cpu = cpu_of_an_event(sending)

    print(f"A node review is {len(json.dumps(fresh, separators=(',', ':'))) / 1000:.0f} KB")
    for name, case in cases.items():
        smaller, _, tenfold = name.partition(", 10x")
        if tenfold:
            show(name, f"{case.cpu_each / cases[smaller].cpu_each:.1f} times the CPU", "at most about 10")
        elif name.startswith(("OPA", "pod")):
            show(name, str(case), "none")
        else:
            like = "allowed, spaced" if case.spaced else "allowed" if "allowed" in name else "denied"
            yardstick = cases[f"OPA, operator {like}"]
            show(name, f"{case}; {case.cpu_each / yardstick.cpu_each:.2f} of OPA's CPU", "at most 0.45")
    show("a replica's first denial for a node, with its proof", f"CPU {first_cpu * 1000:.2f} ms", "none")
    show("sending one Event, at most 20 a second", f"CPU {event_cpu * 1000:.2f} ms", "none")


if __name__ == "__main__":
    main()
