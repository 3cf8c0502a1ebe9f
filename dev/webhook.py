"""The real `gpuwarden serve` on loopback, alone or registered with a control plane."""

import json
import ssl
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import urllib3
from prometheus_client.parser import text_string_to_metric_families

from dev.chart import PATIENT, WEBHOOKS, admission_objects, registered
from dev.control_plane import ControlPlane
from dev.pki import Pki
from dev.processes import Process, free_port
from dev.tools import own_command
from kubeio.objects import Json


class Webhook:
    """A context manager. Without `kubeconfig` the server has no API access."""

    def __init__(
        self,
        folder: Path,
        pki: Pki,
        config: Json | None = None,
        *,
        kubeconfig: Path | None = None,
        tls_flags: Sequence[str] | None = None,
        command: Path | None = None,
        namespace: str | None = None,
    ) -> None:
        self.port = free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self.tls = ssl.create_default_context(cafile=pki.ca)
        self.http = urllib3.PoolManager(ssl_context=self.tls, retries=False, timeout=30)
        self._log = folder / f"webhook-{self.port}.log"
        self._env = {"KUBECONFIG": str(kubeconfig or folder / "no-kubeconfig")}
        if tls_flags is None:
            pair = pki.server()
            tls_flags = [f"--tls-cert={pair.cert}", f"--tls-key={pair.key}"]
        program = command or own_command("gpuwarden")
        self._command = [str(program), "serve", "--host=127.0.0.1", f"--port={self.port}", *tls_flags]
        if namespace:
            self._command.append(f"--namespace={namespace}")
        if config is not None:
            file = folder / f"webhook-{self.port}.yaml"
            file.write_text(json.dumps(config))
            self._command.append(f"--config={file}")

    def start(self) -> None:
        self.process = Process(self._command, self._log, self._env)
        try:
            self.process.wait_until(self.is_ready, "the webhook to be ready")
        except BaseException:
            self.stop()
            raise

    def stop(self) -> None:
        self.process.kill()

    def shut_down(self) -> None:
        """As the kubelet ends a pod, so that the server saves what it has recorded."""
        self.process.popen.terminate()
        self.process.popen.wait(60)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def is_ready(self) -> bool:
        with suppress(urllib3.exceptions.HTTPError):
            return self.http.request("GET", f"{self.url}/readyz").status == 200
        return False

    def post(self, route: str, body: Json | bytes) -> urllib3.BaseHTTPResponse:
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        return self.http.request("POST", self.url + route, body=data)

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples that have these labels."""
        text = self.http.request("GET", f"{self.url}/metrics").data.decode()
        return sum(
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def log_lines(self) -> list[Json]:
        return [json.loads(line) for line in self.process.output().splitlines()]


def unverified_context() -> ssl.SSLContext:
    """As the kubelet's probes connect, for a server whose certificate is from its own CA."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def unverified_pool() -> urllib3.PoolManager:
    urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
    return urllib3.PoolManager(
        ssl_context=unverified_context(), cert_reqs="CERT_NONE", retries=False, timeout=30
    )


@contextmanager
def guarded(
    plane: ControlPlane,
    config: Json | None = None,
    *,
    values: Mapping[str, object] = PATIENT,
    kinds: Collection[str] = WEBHOOKS,
    kubeconfig: Path | None = None,
    namespace: str | None = None,
) -> Iterator[Webhook]:
    """A webhook that `plane` calls as the chart, rendered with `values`, tells it to."""
    with (
        Webhook(plane.folder, plane.pki, config, kubeconfig=kubeconfig, namespace=namespace) as webhook,
        registered(plane, admission_objects(plane, webhook.url, dict(values), kinds)),
    ):
        yield webhook
