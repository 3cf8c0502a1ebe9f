"""A real Prometheus on loopback, set up from the chart's monitors and alerts. Only `for` is left out."""

import json
from contextlib import suppress

import urllib3

from dev.processes import Process, free_port
from dev.tools import installed
from tests.support.charts import one
from tests.support.children import constant

# For a controller, whose figures about the fleet are otherwise up to 15 s old.
EAGER_AUDITS = constant("gpuwarden.controller.standing_audit._SHORTEST_REST", 0.5)


class Prometheus(Process):
    """Scrapes as the Prometheus Operator would for these PodMonitors, and calls each job NAMESPACE/NAME."""

    def __init__(self, folder, objects, ports):
        alerts = one(objects, "PrometheusRule")["spec"]["groups"][0]["rules"]
        groups = [{"name": "gpuwarden", "rules": [alert | {"for": "0s"} for alert in alerts]}]
        (folder / "rules.yaml").write_text(json.dumps({"groups": groups}))
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "250ms"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [
                self._job(one(objects, "PodMonitor", name), port) for name, port in ports.items()
            ],
        }
        (folder / "prometheus.yaml").write_text(json.dumps(config))
        self._jobs = len(ports)
        self._address = f"127.0.0.1:{free_port()}"
        flags = [
            f"--config.file={folder / 'prometheus.yaml'}",
            f"--storage.tsdb.path={folder / 'tsdb'}",
            f"--web.listen-address={self._address}",
        ]
        super().__init__([installed("prometheus", "prometheus") / "prometheus", *flags], folder / "prom.log")

    @staticmethod
    def _job(monitor, port):
        (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
        (relabel,) = endpoint["relabelings"]
        labels = {"__meta_kubernetes_pod_node_name": "gpu-1", "pod": "pod-1"}
        return {
            "job_name": "{namespace}/{name}".format(**monitor["metadata"]),
            "scheme": endpoint.get("scheme", "http"),
            "tls_config": {
                "insecure_skip_verify": endpoint.get("tlsConfig", {}).get("insecureSkipVerify", False)
            },
            "relabel_configs": [
                {"source_labels": relabel["sourceLabels"], "target_label": relabel["targetLabel"]}
            ],
            "static_configs": [{"targets": [f"127.0.0.1:{port}"], "labels": labels}],
        }

    def get(self, path):
        with suppress(urllib3.exceptions.HTTPError, ValueError):
            return urllib3.request("GET", f"http://{self._address}/api/v1/{path}", retries=False).json()[
                "data"
            ]
        return {}

    def wait_for_scrapes(self):
        self.wait_until(
            lambda: len(self.get("query?query=up==1").get("result", ())) == self._jobs, "every scrape"
        )

    def query(self, expression):
        """Each series' value by the values of its labels, in the order of their names."""
        url = f"http://{self._address}/api/v1/query"
        answer = urllib3.request("GET", url, fields={"query": expression}, timeout=60).json()
        assert answer["status"] == "success" and not answer.get("warnings"), (expression, answer)
        return {
            " ".join(value for _, value in sorted(each["metric"].items())): float(each["value"][1])
            for each in answer["data"]["result"]
        }

    def wait_for(self, *names):
        """The summaries of the firing alerts, once they are exactly these."""

        found = {}

        def firing():
            nonlocal found
            if (alerts := self.get("alerts").get("alerts")) is None:
                return None
            found = {each["labels"]["alertname"]: each["annotations"]["summary"] for each in alerts}
            return found.keys() == {f"Gpuwarden{name}" for name in names} and [found]

        try:
            return self.wait_until(firing, f"just {names} to fire")[0]
        except TimeoutError as error:
            error.add_note(f"firing: {sorted(found)}")
            raise
