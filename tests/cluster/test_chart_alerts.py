"""A real Prometheus evaluates the chart's alerts over the real servers' metrics. Only `for` is left out."""

import pytest
import urllib3

from dev.agent import LocalAgent, agent_account
from dev.chart import render
from dev.nvml import GPU_IS_LOST, h100s
from dev.reviews import account_user, node_review
from dev.tools import ROOT
from dev.webhook import Webhook
from tests.support.charts import EVERYTHING, one
from tests.support.prometheus import Prometheus

DCGM = "nvidia.com/gpu.deploy.dcgm"
OPERATOR = account_user("gpu-operator")
NO_CONTROLLER = {"controller": {"enabled": False}}


def rules(values=EVERYTHING):
    return one(render(values), "PrometheusRule")["spec"]["groups"][0]["rules"]


def test_each_alert_fires_for_its_cause_and_none_without(plane, tmp_path):
    with LocalAgent(plane, agent_account(plane), tmp_path) as agent, Webhook(tmp_path, plane.pki) as webhook:
        agent.nvml.write(h100s(2))
        agent.start("--interval=0.5", "--stuck-after=1")
        agent.wait_for("True")
        values = {"certificates": {"builtIn": {"certLifetime": "1h"}}}
        ports = {"gpuwarden": webhook.port, "gpuwarden-agent": agent.port}
        with Prometheus(tmp_path, render(EVERYTHING | values | NO_CONTROLLER), ports) as prometheus:
            prometheus.wait_for_scrapes()
            prometheus.wait_for()

            agent.nvml.write(h100s(2, handle=GPU_IS_LOST))
            assert prometheus.wait_for("GPUUnhealthy") == {
                "GpuwardenGPUUnhealthy": "GPU 0 of gpu-1 has failed (GPULost)."
            }

            def alert_for_a_pod_that_keeps_asking():
                urllib3.request("GET", f"{agent.url}/verdict?namespace=jobs&pod=train&waiting=1")
                return "1 pods wait on gpu-1" in str(prometheus.get("alerts"))

            prometheus.wait_until(alert_for_a_pod_that_keeps_asking, "the alert for a waiting pod")
            plane.set_labels(agent.node_name, {DCGM: "paused-for-mig-change"})
            prometheus.wait_until(lambda: "PauseStuck" in str(prometheus.get("alerts")), "the stuck pause")
            agent.stop()
            prometheus.wait_for("AgentSilent")

            def denied_again():
                webhook.post("/mutate/nodes", node_review(OPERATOR, {DCGM: "false"}, {DCGM: "true"}))
                return "GpuwardenOperatorDenied" in str(prometheus.get("alerts"))

            prometheus.wait_until(denied_again, "the operator's alert")
            webhook.stop()
            prometheus.wait_for("AgentSilent", "OperatorDenied", "WebhookDown")


def test_an_agent_that_cannot_write_and_a_certificate_near_its_end(plane, tmp_path):
    read_only = [{"apiGroups": [""], "resources": ["nodes"], "verbs": ["list", "watch"]}]
    account = plane.service_account("gpuwarden-dev", "read-only-agent", read_only)
    with LocalAgent(plane, account, tmp_path) as agent, Webhook(tmp_path, plane.pki) as webhook:
        agent.nvml.write(h100s(1))
        (agent.folder / "state/xids.new").mkdir(parents=True)
        agent.start()
        values = {"monitoring": EVERYTHING["monitoring"] | {"certificateWarningSeconds": 400_000_000}}
        ports = {"gpuwarden": webhook.port, "gpuwarden-agent": agent.port}
        with Prometheus(tmp_path, render(values | NO_CONTROLLER), ports) as prometheus:
            prometheus.wait_for_scrapes()
            summaries = prometheus.wait_for("AgentCannotSave", "AgentSilent", "CertificateExpiring")
    assert "pod-1" in summaries["GpuwardenCertificateExpiring"]


@pytest.mark.parametrize(
    ("certificates", "seconds"),
    [({}, 14400), ({"builtIn": {"certLifetime": "1h30m"}}, 900), ({"source": "certManager"}, 604800)],
)
def test_the_warning_comes_after_a_renewal_was_due(certificates, seconds):
    (alert,) = (
        each for each in rules(EVERYTHING | {"certificates": certificates}) if "Cert" in each["alert"]
    )
    assert alert["expr"].endswith(f"< {seconds}")


def test_alerts_can_be_left_out_and_leave_with_their_part():
    monitoring = EVERYTHING["monitoring"] | {"disabledAlerts": ["GpuwardenWebhookDown"]}
    names = [
        each["alert"]
        for each in rules({"monitoring": monitoring, "agent": {"enabled": False}} | NO_CONTROLLER)
    ]
    assert names == ["GpuwardenCertificateExpiring", "GpuwardenOperatorDenied"]


def test_the_alert_for_a_failed_gpu_links_to_the_runbook():
    url = "https://git.example.com/gpuwarden/docs/guides/gpu-failed.md"
    linked, plain = (
        rules(EVERYTHING | {"monitoring": EVERYTHING["monitoring"] | each})[0]
        for each in ({"runbookUrl": url}, {})
    )
    assert linked["annotations"]["runbook_url"] == url
    assert "docs/guides/gpu-failed.md" in plain["annotations"]["description"]


def test_every_alert_is_documented():
    page = (ROOT / "docs/guides/monitoring.md").read_text()
    assert [each["alert"] for each in rules() if f"`{each['alert']}`" not in page] == []
