"""What goes wrong during the soak. Each fault returns once the deployment has recovered."""

import base64
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import psutil

from dev.chart import ADMISSION
from dev.controller import LocalController
from dev.deployment import NAME, NAMESPACE, Deployment
from dev.processes import wait_until
from dev.soak.traffic import Traffic
from dev.webhook import Webhook

ALL_DOWN = "every replica down"
LEADER_KILLED = "the controller's leader killed"
_LEASE = f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases/{NAME}-controller"


def leader_of(controllers: list[LocalController]) -> LocalController:
    """Waits until one leads and has listed the fleet."""

    def synced() -> LocalController | None:
        return next((each for each in controllers if each.metric("gpuwarden_controller_synced")), None)

    return wait_until(synced, "a controller to lead", timeout=180, interval=0.5)


class Faults:
    def __init__(
        self,
        traffic: Traffic,
        deployment: Deployment,
        controllers: list[LocalController],
        seconds_each: float,
        *,
        real_deadlines: bool,
    ) -> None:
        self._traffic = traffic
        self._plane = traffic.plane
        self._deployment = deployment
        self._controllers = controllers
        self._seconds = seconds_each
        self._has_real_deadlines = real_deadlines
        self.lasting_replica = deployment.replicas[-1]

    def while_one_replica_lives(self) -> dict[str, Callable[[], None]]:
        """The API server's connections leave a replica that fails, so the faults alternate between the two.

        None ends a process of the last one, so its memory can be followed throughout.
        """
        return {
            "a worker killed": self._kill_worker,
            "a replica hung": self._hang_replica,
            "a replica restarted": self._restart_replica,
            **({"the CA rotated": self._rotate_ca} if self._has_real_deadlines else {}),
            LEADER_KILLED: self._kill_leader,
            "the API server restarted": self._restart_apiserver,
        }

    def _kill_worker(self) -> None:
        replica = self._deployment.replicas[0]
        (worker,) = psutil.Process(replica.process.pid).children()
        worker.kill()
        wait_until(replica.is_ready, "a new worker")

    def _hang_replica(self) -> None:
        """It stays in the Service, as it does until its readiness probe has failed."""
        replica = self._deployment.replicas[-1]
        os.killpg(replica.process.pid, signal.SIGSTOP)
        time.sleep(min(self._seconds, 20))
        os.killpg(replica.process.pid, signal.SIGCONT)
        replica.http.clear()  # On waking, it drops the connections that are past their deadline.
        wait_until(replica.is_ready, "the replica to wake")
        expiry = "gpuwarden_certificate_expiry_timestamp_seconds"
        wait_until(lambda: replica.metric(expiry) > time.time() + 5, "a fresh certificate", interval=0.2)

    def _restart_replica(self) -> None:
        replica = self._deployment.replicas[0]
        with self._out_of_service(replica):
            replica.process.popen.terminate()
            replica.process.popen.wait(60)

    def _rotate_ca(self) -> None:
        (old,) = self._trusted()
        annotation = {"metadata": {"annotations": {"gpuwarden.dev/rotate": "now"}}}
        self._plane.admin.patch(f"/api/v1/namespaces/{NAMESPACE}/secrets/{NAME}-ca", annotation)
        wait_until(lambda: old not in self._trusted(), "the old CA to be dropped", timeout=180, interval=0.5)

    def _trusted(self) -> list[bytes]:
        hooks = self._plane.admin.get(f"{ADMISSION}/mutatingwebhookconfigurations/{NAME}")["webhooks"]
        bundle = base64.b64decode(hooks[0]["clientConfig"]["caBundle"])
        return bundle.split(b"-----BEGIN")[1:]

    def _kill_leader(self) -> None:
        """It cannot give up its Lease, so nobody leads until that has run out."""
        leader = leader_of(self._controllers)
        leader.process.kill()
        if not self._has_real_deadlines:
            self._plane.admin.patch(_LEASE, {"spec": {"leaseDurationSeconds": 1}})
        leader_of(self._controllers)
        leader.start()

    def _restart_apiserver(self) -> None:
        self._traffic.api_is_up.clear()
        self._plane.stop_apiserver()
        self._plane.start_apiserver()
        self._traffic.api_is_up.set()

    @contextmanager
    def every_replica_down(self) -> Iterator[None]:
        with ExitStack() as recovery:
            for replica in self._deployment.replicas:
                recovery.enter_context(self._out_of_service(replica))
                replica.stop()
            yield

    @contextmanager
    def _out_of_service(self, replica: Webhook) -> Iterator[None]:
        endpoints = self._deployment.balancer.endpoints
        endpoints.remove(replica.port)
        yield
        replica.start()
        endpoints.append(replica.port)
