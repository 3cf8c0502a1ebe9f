"""The daily counts in their ConfigMap, and `gpuwarden report`."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from dev import operand_pods
from dev.chart import render
from dev.control_plane import RBAC
from dev.operator_objects import existing
from dev.processes import wait_until
from dev.reviews import account_user, node_review
from dev.webhook import Webhook
from gpuconfig.outcomes import Outcome
from kubeio.client import Client
from kubeio.errors import ApiError
from tests.support.api_relay import ApiRelay
from tests.support.charts import helm_install, installed, pod_spec
from tests.support.children import children_run_first, constant
from tests.support.real_objects import READ_NODES, of_real_daemon_set, real_node
from tests.support.recording import counts, in_json, run
from webhook.findings import Finding, Ruling, Verdict
from webhook.recording.store import CountStore
from webhook.recording.writes import Write

PLUGIN = "nvidia.com/gpu.deploy.device-plugin"
DENIED = ("operator-stale-overwrite", "operator", "denied", "denied")
ALL_OF_IT = [{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get", "create", "patch"]}]


def path(namespace):
    return f"/api/v1/namespaces/{namespace}/configmaps/gpuwarden-counts"


def release_in(plane, namespace):
    """As much of one as shows where it is."""
    binding = {
        "metadata": {"name": namespace, "labels": {"app.kubernetes.io/name": "gpuwarden"}},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "none"},
        "subjects": [{"kind": "ServiceAccount", "namespace": namespace, "name": "gpuwarden"}],
    }
    return existing(plane, f"{RBAC}/clusterrolebindings", binding)


@pytest.fixture
def namespace(own_plane):
    name = f"counts-{uuid.uuid4().hex[:8]}"
    own_plane.ensure_account(name)
    with release_in(own_plane, name):
        yield name
    if own_plane.admin.find(path(name)):
        own_plane.admin.delete(path(name))


def serving(plane, namespace, config=None, kubeconfig=None):
    config = {"recording": {"events": False}, **(config or {})}
    return Webhook(
        plane.folder, plane.pki, config, kubeconfig=kubeconfig or plane.kubeconfig, namespace=namespace
    )


def stale(plane, webhook, node, dry_run=False):
    review = node_review(
        account_user("gpu-operator"), {PLUGIN: "false"}, {PLUGIN: "true"}, real_node(plane, node)
    )
    review["request"]["dryRun"] = dry_run
    return webhook.post("/mutate/nodes", review).json()["response"]


def denial(days_ago=0, message="m"):
    ruling = Ruling(Finding("operator-stale-overwrite", Outcome.DENIED, message), Outcome.DENIED)
    at = (datetime.now(UTC) - timedelta(days=days_ago)).timestamp()
    return Write(at, "uid", "alice", "Node", "gpu-1", "gpu-1", Verdict("operator", (ruling,)), ())


def saved(client, namespace, *writes):
    store = CountStore(client, namespace)
    for write in writes:
        store.count(write)
    store.save()
    return store


def test_a_trial_and_the_enforcing_after_it_outlive_their_replicas(own_plane, namespace):
    pod = operand_pods.pod_review(of_real_daemon_set(own_plane, operand_pods.device_plugin_pod()))
    real = real_node(own_plane, "gpu-1")
    for trial in (True, False):
        with serving(
            own_plane, namespace, {"trial": trial, "injection": {"image": "gpuwarden:1"}}
        ) as webhook:
            for node in ("gpu-1", "gpu-1", "gpu-2"):
                stale(own_plane, webhook, node)
            stale(own_plane, webhook, "gpu-3", dry_run=True)
            webhook.post("/mutate/pods", pod)
            webhook.post("/validate/nodes", node_review("alice", {}, {PLUGIN: "mine"}, real))
            webhook.post(
                "/mutate/nodes",
                node_review(account_user("nvidia-driver"), {PLUGIN: "false"}, {PLUGIN: "true"}, real),
            )
            webhook.shut_down()
    assert counts(own_plane) == {
        DENIED: 2,
        ("operator-stale-overwrite", "operator", "warned", "denied"): 2,
        ("manager-opt-out", "driver-manager", "repaired", "repaired"): 1,
        ("manager-opt-out", "driver-manager", "warned", "repaired"): 1,
        ("inject-config-sync", "operand", "injected", "injected"): 1,
        ("inject-config-sync", "operand", "warned", "injected"): 1,
        ("deploy-custom-value", "person", "warned", "warned"): 2,
    }
    lines = [line.split() for line in run(own_plane.kubeconfig, "report").stdout.splitlines()]
    assert ["operator-stale-overwrite", "operator", "would", "have", "denied", "2"] in lines
    examples = in_json(own_plane.kubeconfig, "report")["rules"][0]["examples"]
    assert [(each["name"], each["user"]) for each in examples] == [
        ("gpu-2", "system:serviceaccount:gpu-operator:gpu-operator"),
        ("gpu-1", "system:serviceaccount:gpu-operator:gpu-operator"),
    ]


def test_two_running_replicas_add_up_a_burst(own_plane, namespace):
    eager = constant("webhook.recording.recorder._SECONDS_BETWEEN_SAVES", 1)
    with (
        children_run_first(eager),
        serving(own_plane, namespace) as first,
        serving(own_plane, namespace) as second,
    ):
        wait_until(
            lambda: "No rule has fired" in run(own_plane.kubeconfig, "report").stdout, "an empty report"
        )
        with ThreadPoolExecutor(16) as pool:
            list(
                pool.map(
                    lambda number: stale(own_plane, (first, second)[number % 2], f"gpu-{number}"), range(1000)
                )
            )
        wait_until(lambda: counts(own_plane) == {DENIED: 1000}, "every count", interval=0.5)


def test_replicas_that_create_and_write_at_once_lose_nothing(own_plane, namespace):
    def replica(_):
        store = CountStore(own_plane.admin, namespace)
        for _ in range(15):
            store.count(denial())
            store.save()
        return store

    with ThreadPoolExecutor(6) as pool:
        stores = list(pool.map(replica, range(6)))
    for store in stores:
        store.save()
    assert counts(own_plane) == {DENIED: 90}


def test_a_write_whose_answer_is_lost_is_not_counted_twice(own_plane, namespace):
    own_plane.service_account(namespace, "relayed", ALL_OF_IT)
    with ApiRelay(own_plane) as relay:
        kubeconfig = own_plane.write_kubeconfig({"token": own_plane.token(namespace, "relayed")}, relay.url)
        store = saved(Client(str(kubeconfig), timeout=60), namespace)
        relay.garble_once(b"the first", b'the"first')
        store.count(denial(message="the first"))
        store.save()
        assert counts(own_plane) == {DENIED: 1}
        assert store.save(), "the replica should not know yet that its write was stored"
    assert counts(own_plane) == {DENIED: 1}


def test_without_the_right_reviews_go_on_and_the_counts_wait(own_plane, namespace):
    with serving(
        own_plane, namespace, kubeconfig=own_plane.service_account(namespace, "late", [READ_NODES])
    ) as webhook:
        wait_until(lambda: webhook.metric("gpuwarden_count_saves_total", result="failed"), "a failed save")
        assert stale(own_plane, webhook, "gpu-1")["status"]["code"] == 409 and webhook.is_ready()
        own_plane.service_account(namespace, "late", ALL_OF_IT)
        webhook.shut_down()
        (line,) = (line for line in webhook.log_lines() if line["message"] == "cannot save the counts")
    assert "forbidden" in line["cause"]
    assert counts(own_plane) == {DENIED: 1}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"version": "2", "counts.json": "{}"}, "it has version 2"),
        ({"version": "1", "counts.json": "{"}, "damaged"),
    ],
)
def test_a_newer_or_damaged_config_map_is_left_alone_until_it_is_deleted(own_plane, namespace, data, cause):
    own_plane.admin.create(
        path(namespace).rpartition("/")[0], {"metadata": {"name": "gpuwarden-counts"}, "data": data}
    )
    store = saved(own_plane.admin, namespace, denial())
    assert own_plane.admin.get(path(namespace))["data"] == data
    result = run(own_plane.kubeconfig, "report")
    assert result.exit_code == 2 and cause in result.stderr
    own_plane.admin.delete(path(namespace))
    store.count(denial())
    store.save()
    assert counts(own_plane) == {DENIED: 2}


def test_an_idle_replica_writes_nothing(own_plane, namespace):
    store = saved(own_plane.admin, namespace, denial())
    before = own_plane.admin.get(path(namespace))
    store.save()
    saved(own_plane.admin, namespace)
    assert own_plane.admin.get(path(namespace)) == before


def test_since_chooses_the_days_and_users_text_stays_text(own_plane, namespace):
    saved(own_plane.admin, namespace, *(denial(days, "\x1b[2J[bold]x") for days in (0, 3, 10, 29, 33)))
    assert [counts(own_plane, *flags) for flags in ([], ["--since=36h"], ["--since=30d"])] == [
        {DENIED: 2},
        {DENIED: 1},
        {DENIED: 4},
    ]
    assert run(own_plane.kubeconfig, "report").stdout.count("by alice: \\x1b[2J[bold]x\n") == 2


def test_it_finds_the_namespace_or_says_why_not(own_plane, namespace):
    def refusal(kubeconfig, *flags):
        result = run(kubeconfig, "report", *flags)
        assert result.exit_code == 2
        return result.stderr

    assert f"no ConfigMap gpuwarden-counts in the namespace {namespace}. The" in refusal(own_plane.kubeconfig)
    assert "in the namespace default" in refusal(own_plane.kubeconfig, "-n", "default")
    saved(own_plane.admin, namespace, denial())
    reader = own_plane.service_account(namespace, "reader", ALL_OF_IT)
    assert "namespace gpuwarden. If gpuwarden is or was in another namespace, pass --na" in refusal(reader)
    assert in_json(reader, "report", "--namespace", namespace)["rules"][0]["count"] == 1
    with release_in(own_plane, "default"):
        assert f"pass --namespace: {namespace}, default" in refusal(own_plane.kubeconfig)


@pytest.mark.parametrize("flag", ["--since=31d", "--since=7", "--since=-1d", "--since=", "--namespace=a/b"])
def test_a_bad_flag_is_refused_by_name(flag):
    result = run("unused", "report", flag)
    assert result.exit_code == 2 and flag.partition("=")[0] in result.stderr.splitlines()[-1]


def test_with_counts_off_there_is_no_config_map(own_plane, namespace):
    with serving(own_plane, namespace, {"recording": {"counts": False}}) as webhook:
        stale(own_plane, webhook, "gpu-1")
        webhook.shut_down()
    assert own_plane.admin.find(path(namespace)) is None


def test_the_charts_rights_reach_one_config_map_which_helm_and_gitops_leave_alone(own_plane):
    with installed(own_plane, {}, "--no-hooks"):
        client = Client(str(own_plane.write_kubeconfig({"token": own_plane.token("gpuwarden", "gpuwarden")})))
        store = saved(client, "gpuwarden", denial())
        wait_until(lambda: not store.save(), "the grant to take effect")
        with pytest.raises(ApiError, match="forbidden"):
            client.create("/api/v1/namespaces/gpuwarden/configmaps", {"metadata": {"name": "another"}})
        with pytest.raises(ApiError, match="forbidden"):
            client.patch("/api/v1/namespaces/gpuwarden/configmaps/gpuwarden", {"data": {"a": "b"}})
        helm_install(own_plane, {"trial": True}, "--no-hooks")
    assert counts(own_plane) == {DENIED: 1}
    metadata = own_plane.admin.get(path("gpuwarden"))["metadata"]
    own_plane.admin.delete(path("gpuwarden"))
    assert "app.kubernetes.io/instance" not in metadata["labels"] and "annotations" not in metadata
    assert not [
        each
        for each in render()
        if (each["kind"], each["metadata"]["name"]) == ("ConfigMap", "gpuwarden-counts")
    ]


@pytest.mark.parametrize(
    ("recording", "roles"),
    [
        (None, {"gpuwarden-events", "gpuwarden-counts"}),
        ({"events": False}, {"gpuwarden-counts"}),
        ({"counts": False}, {"gpuwarden-events"}),
    ],
)
def test_each_right_is_granted_only_while_its_record_is_kept(recording, roles):
    names = {each["metadata"]["name"] for each in render({"recording": recording}) if each["kind"] == "Role"}
    assert names & {"gpuwarden-events", "gpuwarden-counts"} == roles


@pytest.mark.parametrize(
    "certificates",
    [{}, {"source": "certManager"}, {"source": "secret", "secret": {"name": "s", "annotations": {"a": "b"}}}],
)
def test_the_chart_passes_its_namespace_with_every_source_of_certificates(certificates):
    (container,) = pod_spec(render({"certificates": certificates}, namespace="ns"), "webhook")["containers"]
    assert container["args"].count("--namespace=ns") == 1
