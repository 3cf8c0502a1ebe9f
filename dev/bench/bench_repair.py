"""Our own share of a repair among 5,000 nodes: all but the job, the reboot and the configured waits."""

import time
from collections.abc import Callable

import click

from dev import machines
from dev.bench.big_fleet import PODS, fill, node_name
from dev.bench.big_history import fill_history
from dev.bench.stopwatch import show
from dev.control_plane import ControlPlane
from dev.controller import LocalController, enforcing
from dev.machines import Machine
from dev.operator_objects import installed_operator
from dev.processes import wait_until
from kubeio.objects import Json

REPAIRS = 5


def seconds_until(machine: Machine, is_done: Callable[[Json], bool], cause: Callable[[], object]) -> float:
    started = time.monotonic()
    cause()
    wait_until(lambda: is_done(machine.read()), f"the repair of {machine.name}", 120, interval=0.05)
    return time.monotonic() - started


def come_up(plane: ControlPlane, machine: Machine) -> None:
    name = f"nvidia-cuda-validator-{machine.name}"
    spec = {"nodeName": machine.name, "containers": [{"name": "test", "image": "validator"}]}
    machine.reboot()
    machine.report()
    plane.admin.create(PODS, {"metadata": {"name": name}, "spec": spec})
    plane.admin.patch(f"{PODS}/{name}/status", {"status": {"phase": "Succeeded"}})


def repair(plane: ControlPlane, machine: Machine) -> tuple[float, float, float]:
    job = f"job-{machine.name}"
    plane.set_labels(machine.name, {"nvidia.com/mig.config.state": "success"})
    machine.reboot()
    machine.report()
    machine.start_pod(job)
    return (
        seconds_until(
            machine, lambda node: machines.stage_of(node) == "closed", lambda: machine.report("reboot")
        ),
        seconds_until(machine, machines.is_asked, lambda: machine.set_phase(job, "Succeeded")),
        seconds_until(machine, lambda node: not machines.is_closed(node), lambda: come_up(plane, machine)),
    )


@click.command()
@click.option("--nodes", "count", default=5000, type=click.IntRange(REPAIRS), show_default=True)
def main(count: int) -> None:
    values = enforcing(quarantine={"afterSeconds": 0, "releaseAfterSeconds": 0}, repair={})
    with ControlPlane() as plane, installed_operator(plane, {}):
        fill(plane, count)
        controller = LocalController(plane, values)
        fill_history(plane, count)
        controller.start()
        with controller.process:
            controller.wait_until_leading(900)
            rounds = [repair(plane, Machine(plane, node_name(number))) for number in range(REPAIRS)]
    steps = (
        "from the failure to a closed node",
        "from the job's end to the request",
        "from the boot to an open node",
    )
    for what, seconds in zip(steps, zip(*rounds, strict=True), strict=True):
        show(what, f"worst {max(seconds):.1f} s", "none")
    totals = ", ".join(f"{sum(each):.1f}" for each in rounds)
    show(f"our share of a repair, {count} nodes", f"{totals} s", "under 15 s")


if __name__ == "__main__":
    main()
