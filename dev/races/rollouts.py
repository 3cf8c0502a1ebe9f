"""A busy pool of model nodes in memory, on a clock that moves one second with each step."""

import random
from collections.abc import Iterable, Sequence
from itertools import count

from dev.operator_objects import cluster_policy
from dev.races.controlled import Controlled
from dev.races.gpu_pool import CONFIG_MAPS, POLICY, Harms, ModelNode, pool_node
from gpuconfig.settings.config import Config
from gpuwarden.controller.plan import Plan
from gpuwarden.controller.steps import Act
from gpuwarden.fleet.fleet import NodeView, fleet_of
from gpuwarden.objects.kinds import PODS
from gpuwarden.rollout.moves import Move, RolloutTerms, Sights
from gpuwarden.rollout.proposal import Proposal
from gpuwarden.rollout.stages import dropping, queueing
from gpuwarden.rollout.turn import Turn, turn_of
from kubeio.objects import Json

_CORDON: Json = {"f:spec": {"f:unschedulable": {}}}
# The steps between the scheduler's look at a node and its binding.
_BINDING_TAKES = 2


class MemoryPool:
    def __init__(
        self, size: int, others: Iterable[Json], seed: int = 0, config: Config | None = None
    ) -> None:
        self.fleet = Controlled(config or Config(), [cluster_policy(POLICY), *CONFIG_MAPS, *others])
        self.chance, self.harms, self.load = random.Random(seed), Harms(), 0.0
        """`load` is the chance that an idle, open node is sent a job in one step."""
        self.jobs: dict[str, tuple[str, float]] = {}
        """The node of each, and when it ends."""
        self.most_closed, self.jobs_run = 0, 0
        self._operands: dict[str, str] = {}
        self._bindings: list[tuple[float, str]] = []
        self._numbers = count(1)
        self.models: dict[str, ModelNode] = {}
        for number in range(1, size + 1):
            self.add(pool_node(f"gpu-{number}"))

    def add(self, node: Json) -> None:
        self.fleet.put(node)
        name = node["metadata"]["name"]
        self.models[name] = ModelNode(name, self, self.harms)

    def node(self, name: str) -> Json:
        return self.fleet.nodes[name]

    def patch(self, name: str, patch: Json, manager: str, is_apply: bool = False) -> None:
        """With `managedFields` for the cordon alone."""
        node, spec = self.node(name), patch.get("spec", {})
        owners = node["metadata"].get("managedFields", [])
        if "unschedulable" in spec and not spec["unschedulable"]:
            owners = []
        elif spec.get("unschedulable") and (is_apply or not node["spec"].get("unschedulable")):
            owners = [*owners, {"manager": manager, "fieldsV1": _CORDON}]
        self.fleet.patch(name, {"metadata": {"managedFields": owners}})
        self.fleet.patch(name, patch)

    def operands_on(self, name: str) -> Sequence[str]:
        return [pod for pod, node in self._operands.items() if node == name]

    def add_operand(self, pod: Json) -> None:
        self._operands[pod["metadata"]["name"]] = pod["spec"]["nodeName"]
        self.fleet.put(pod)

    def remove_operand(self, name: str) -> None:
        self._operands.pop(name, None)
        self.fleet.put_record(PODS, name, None)

    def jobs_on(self, name: str) -> Sequence[str]:
        return [job for job, (node, _) in self.jobs.items() if node == name]

    def end_job(self, job: str) -> None:
        del self.jobs[job]

    def run_job(self, name: str, seconds: float) -> None:
        self.jobs[f"team/job-{next(self._numbers)}"] = name, self.fleet.seconds + seconds
        self.jobs_run += 1
        self.models[name].note_jobs()

    def is_open(self, name: str) -> bool:
        spec = self.node(name)["spec"]
        return not spec.get("unschedulable") and not spec.get("taints")

    @property
    def held(self) -> list[str]:
        hold = "gpuwarden.dev/closed-for-rollout"
        return [name for name in self.models if hold in self.node(name)["metadata"].get("annotations", {})]

    def step(self) -> None:
        now = self.fleet.seconds = self.fleet.seconds + 1
        self.jobs = {job: each for job, each in self.jobs.items() if each[1] > now}
        for _, name in (each for each in self._bindings if each[0] == now):
            self.run_job(name, self.chance.randint(5, 40))
        self._bindings = [each for each in self._bindings if each[0] > now]
        for name, model in self.models.items():
            offers = any(
                key != "cpu" and each != "0" for key, each in self.node(name)["status"]["allocatable"].items()
            )
            if self.is_open(name) and offers and not self.jobs_on(name) and self.chance.random() < self.load:
                self._bindings.append((now + _BINDING_TAKES, name))
            model.step()
        self.most_closed = max(self.most_closed, len(self.held))

    def views(self) -> Sequence[NodeView]:
        return fleet_of(self.fleet.cache.snapshot(), self.fleet.config, self.fleet.now.wall).views

    def agree_to(self, proposal: Proposal) -> None:
        nodes = {view.name: view.node for view in proposal.views}
        for name in proposal.to_drop:
            self.write(dropping(nodes[name], ""))
        for name, record in proposal.to_queue.items():
            self.write(queueing(nodes[name], record))

    def write(self, move: Move) -> bool:
        name = move.node.name
        if self.node(name)["metadata"]["resourceVersion"] != move.node.version:
            return False
        if move.needs_empty and self.jobs_on(name):
            return False
        if move.pod:
            self.remove_operand(move.pod.name)
        else:
            self.patch(name, move.patch, move.field_manager, move.is_apply)
        return True


class ModelCommand:
    """The decisions of `gpuwarden rollout`. A new one is the same command after a kill."""

    def __init__(self, pool: MemoryPool, terms: RolloutTerms) -> None:
        self.pool, self.terms, self._sights = pool, terms, Sights(pool.fleet.now.wall)
        self.written: list[str] = []
        """As `close gpu-1`."""

    def decide(self) -> Turn:
        self._sights.wall, self._sights.steady = self.pool.fleet.now.wall, self.pool.fleet.seconds
        return turn_of(self.pool.views(), self.terms, self._sights)

    def act(self, turn: Turn) -> None:
        self.written += [f"{move.kind} {move.node.name}" for move in turn.moves if self.pool.write(move)]
        for name in turn.looks:
            self._sights.note_jobs(name, self.pool.jobs_on(name))

    def step(self) -> Turn:
        """The world moves between the decision and its write."""
        turn = self.decide()
        self.pool.step()
        self.act(turn)
        return turn


class ModelController:
    """The controller's cache and plans. `pool.fleet.restart()` is a kill."""

    def __init__(self, pool: MemoryPool) -> None:
        self.pool = pool
        self.written: list[str] = []

    def step(self) -> Plan:
        pool, fleet = self.pool, self.pool.fleet
        plan = fleet.plan()
        pool.step()
        self.written += [f"{act.kind.label} {act.node.name}" for act in plan.writes if self._write(act)]
        for name in (name for turn in fleet.keeping.turns for name in turn.looks):
            fleet.sights.note_jobs(name, pool.jobs_on(name))
        return plan

    def _write(self, act: Act) -> bool:
        pool, name = self.pool, act.node.name
        is_overtaken = pool.node(name)["metadata"]["resourceVersion"] != act.node.version
        if is_overtaken or (act.holds_among and pool.jobs_on(name)):
            return False
        if act.is_delete:
            pool.remove_operand(act.target.path.rpartition("/")[2])
        else:
            pool.patch(name, act.patch, act.field_manager, act.is_apply)
        return True
