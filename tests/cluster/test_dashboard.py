"""The dashboard's and the docs' queries on a real Prometheus that scrapes all three real parts."""

import json
import re
from contextlib import ExitStack, suppress

import pytest

from dev.agent import LocalAgent, agent_account
from dev.chart import render
from dev.control_plane import NODES
from dev.controller import LocalController
from dev.dashboard.board import DASHBOARD, dashboard_json
from dev.fleet_objects import serving_node
from dev.nvml import h100s
from dev.operator_objects import existing, installed_operator
from dev.processes import wait_until
from dev.reviews import account_user, node_review
from dev.tools import ROOT
from dev.webhook import Webhook
from tests.support.charts import EVERYTHING, one
from tests.support.children import children_run_first, constant
from tests.support.controller import DAEMON_SETS, TOLERANT, daemon_set
from tests.support.prometheus import EAGER_AUDITS, Prometheus
from tests.support.real_objects import READ_NODES, real_node

DCGM = "nvidia.com/gpu.deploy.dcgm"
UPGRADE = "nvidia.com/gpu-driver-upgrade-state"
POOL = "NVIDIA-H100-80GB-HBM3"
VARIABLES = {"$cluster": "", "$__rate_interval": "10m", "$__range": "86400s"}
PANELS = {
    each["title"]: each for each in json.loads(DASHBOARD.read_text())["panels"] if each["type"] != "row"
}


class Within:
    def __init__(self, above, below):
        self.above, self.below = above, below

    def __eq__(self, value):
        return self.above < value < self.below

    def __repr__(self):
        return f"between {self.above} and {self.below}"


SOME, A_WHILE = Within(0, 60), Within(0, 600)


class Including(dict):
    """These series, and any others."""

    def __eq__(self, found):
        return all(name in found and value == found[name] for name, value in self.items())


@pytest.fixture(scope="module")
def prometheus(own_plane, tmp_path_factory):
    """Of three nodes with eight GPUs, one is cordoned, and one has an old pause and an Xid 79, and is closed.

    Each rule fires just once, and the webhook has no right to record it.
    """
    plane, folder = own_plane, tmp_path_factory.mktemp("dashboard")
    with ExitStack() as stack:
        stack.enter_context(installed_operator(plane, {}))
        stack.enter_context(existing(plane, DAEMON_SETS, daemon_set("driver", TOLERANT)))
        agent = stack.enter_context(LocalAgent(plane, agent_account(plane), folder))
        states = {"done": "upgrade-done", "waiting": "upgrade-required", agent.node_name: "upgrade-done"}
        for name, state in states.items():
            node = serving_node(name, {UPGRADE: state})
            del node["metadata"]["creationTimestamp"]
            plane.ensure(NODES, node)
            plane.admin.patch(f"{NODES}/{name}", node | {"spec": {"unschedulable": name == "waiting"}})
            plane.admin.patch(f"{NODES}/{name}/status", {"status": node["status"]})
        agent.nvml.write(gpus := h100s(8))
        plane.set_labels(agent.node_name, {DCGM: "paused-for-mig-change"})
        agent.start("--interval=0.5", "--stuck-after=1")
        agent.wait_for("True")

        values = {"controller": {"quarantine": {"mode": "enforce", "afterSeconds": 0, "maxNodes": 2}}}
        with children_run_first(EAGER_AUDITS):
            controller = stack.enter_context(LocalController(plane, values))
        config, account = (
            {"enforceOn": {"pool": "canary"}},
            plane.service_account("gpuwarden", "no-writes", [READ_NODES]),
        )
        with children_run_first(constant("kubeio.events._FORBIDDEN_SECONDS", 0)):
            webhook = stack.enter_context(
                Webhook(folder, plane.pki, config, kubeconfig=account, namespace="default")
            )
        ports = {
            "gpuwarden": webhook.port,
            "gpuwarden-agent": agent.port,
            "gpuwarden-controller": controller.port,
        }
        server = stack.enter_context(Prometheus(folder, render(EVERYTHING), ports))
        server.wait_for_scrapes()

        agent.nvml.xid(gpus[3], 79)
        operator, real = account_user("gpu-operator"), real_node(plane, "done")
        for pool in ("canary", "other"):
            webhook.post(
                "/mutate/nodes", node_review(operator, {DCGM: "false", "pool": pool}, {DCGM: "true"}, real)
            )
        webhook.post("/validate/nodes", node_review("alice", {}, {DCGM: "mine"}, real))
        yield server


def assert_gives(prometheus, query, expected):
    def is_given():
        answers.append(prometheus.query(query))
        return expected == answers[-1]

    answers = []
    with suppress(TimeoutError):
        wait_until(is_given, "the answer", timeout=60, interval=0.2)
    assert expected == answers[-1]


FIRED = {
    "denied operator-stale-overwrite operator": 1,
    "warned operator-stale-overwrite operator": 1,
    "warned deploy-custom-value person": 1,
}
HELD_BACK = {"denied operator-stale-overwrite operator": 1}
LATENCY = Including({"/mutate/nodes": Within(0, 2.1), "/validate/nodes": Within(0, 2.1)})
# For each query of a panel, its series by the values of their labels.
SHOWN = {
    "GPUs present": [{"": 24}],
    "GPUs on offer": [{"": 8}],
    "Failed nodes": [{"": 1}],
    "Closed nodes": [{"": 1}],
    "Faults": [{"": SOME}],
    "Age of the last audit": [{"": A_WHILE}],
    "GPUs present against on offer": [{"": 24}, {"": 8}],
    "Nodes that do not serve all their GPUs": [{"cordoned": 1, "failed": 1}],
    "Failed and closed nodes": [{"": 1}, {"": 1}, {"": 2}],
    "GPUs lost, by cause": [{"failed": 1, "beside-failed": 7, "cordoned": 8}],
    "GPU-hours lost": [
        Including({f"{cause} {POOL}": SOME for cause in ("failed", "beside-failed", "cordoned")})
    ],
    "Share of GPU-hours on offer": [{POOL: Within(0.3, 0.7)}],
    "Failed GPUs": [{"3 gpu-1 0000:13:00.0": 0}],
    "Xids in the hour before": [{"failed xid-79": 1}],
    "Xids by node": [{"gpu-1 failed xid-79": 1}],
    "Pauses by age": [{"under-5m": 1, "5m-30m": 0, "30m-2h": 0, "over-2h": 0}],
    "Oldest pauses": [{"gpu-1 paused-for-mig-change": A_WHILE}],
    "Driver upgrade progress": [{"upgrade-done": 2, "upgrade-required": 1}],
    "Findings by rule": [Including({"gpu-unhealthy fault": 1})],
    "Findings over time": [{"fault": SOME, "warning": Within(-1, 60)}, {"": 0}],
    "The controller's acts": [{"close written": 1}],
    "Interventions a minute": [{"denied": SOME, "warned": SOME, "repaired": 0, "injected": 0}],
    "Rules that fired": [FIRED],
    "What a trial would have done": [HELD_BACK],
    "Review latency": [LATENCY, LATENCY],
    "Reviews a minute": [
        {"/mutate/nodes": SOME, "/validate/nodes": SOME, "/mutate/pods": 0, "/validate/configmaps": 0}
    ],
    "Trouble with records, a minute": [{"dropped": 0, "refused": SOME}, {"failed": SOME}],
}


def filled_in(query, **others):
    for name, value in (VARIABLES | others).items():
        query = query.replace(name, value)
    return query


@pytest.mark.parametrize("title", PANELS)
def test_each_panel_shows_what_was_played(prometheus, title):
    for target, expected in zip(PANELS[title]["targets"], SHOWN[title], strict=True):
        assert_gives(prometheus, filled_in(target["expr"]), expected)
        assert prometheus.query(filled_in(target["expr"], **{"$cluster": "another"})) == {}
        for label in re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", "")):
            assert "" not in prometheus.query(f"count by ({label}) ({filled_in(target['expr'])})")


def test_an_xid_from_before_the_time_range_is_not_shown(prometheus):
    (target,) = PANELS["Xids by node"]["targets"]
    assert_gives(prometheus, filled_in(target["expr"]), {"gpu-1 failed xid-79": 1})
    assert_gives(prometheus, filled_in(target["expr"], **{"$__range": "3s"}), {})


def test_the_cluster_variable_finds_each_part(prometheus):
    _, variable = json.loads(DASHBOARD.read_text())["templating"]["list"]
    (selector,) = re.fullmatch(r"label_values\((.*), cluster\)", variable["query"]).groups()
    jobs = {"gpuwarden/gpuwarden": 1, "gpuwarden/gpuwarden-agent": 1, "gpuwarden/gpuwarden-controller": 1}
    assert_gives(prometheus, f"group by (job) ({selector})", jobs)


DOCUMENTED = {
    "gpuwarden_rule_held_back_total": HELD_BACK,
    "gpuwarden_rule_reviews_total": FIRED,
    "gpuwarden_review_duration_seconds_bucket": LATENCY,
    "gpuwarden_events_total": {"dropped": 0, "refused": 3},
}


@pytest.mark.parametrize(
    "query",
    [
        query
        for page in sorted((ROOT / "docs").rglob("*.md"))
        for query in re.findall(r"```promql\n(.*?)\n```", page.read_text(), re.DOTALL)
    ],
)
def test_each_query_in_the_docs_sees_what_happened_once(prometheus, query):
    assert_gives(prometheus, query, DOCUMENTED[re.search(r"gpuwarden_\w+", query)[0]])


def test_the_file_is_current():
    assert DASHBOARD.read_text() == dashboard_json(), "run `make generate`"


@pytest.mark.parametrize(("labels", "value"), [({}, "1"), ({"grafana_dashboard": "true"}, "true")])
def test_the_chart_holds_the_file_for_grafanas_sidecar(labels, value):
    objects = render({"monitoring": {"dashboard": True, "labels": labels}})
    config_map = one(objects, "ConfigMap", "gpuwarden-dashboard")
    assert config_map["metadata"]["labels"]["grafana_dashboard"] == value
    assert config_map["data"] == {"gpuwarden.json": DASHBOARD.read_text()}


@pytest.mark.parametrize("monitoring", [{}, {"dashboard": None}])
def test_it_is_left_out_unless_asked_for(monitoring):
    assert "grafana_dashboard" not in json.dumps(render({"monitoring": monitoring}))
