import shlex
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from dev.playground.cluster import practice_cluster
from dev.tools import ROOT, own_command, tool

_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _install_commands(folder: Path) -> Path:
    (commands := folder / "bin").mkdir()
    for program in (tool("kubectl"), tool("helm"), own_command("gpuwarden")):
        (commands / program.name).symlink_to(program)
    fail_gpu = shlex.join([sys.executable, "-m", "dev.playground.fail_gpu", str(folder)])
    (commands / "fail-gpu").write_text(f'#!/bin/sh\ncd {shlex.quote(str(ROOT))} && exec {fail_gpu} "$@"\n')
    (commands / "fail-gpu").chmod(0o755)
    return commands


def _stop(*_: object) -> None:
    """A second signal must not cut the clearing up short."""
    for each in _ENDINGS:
        signal.signal(each, signal.SIG_IGN)
    raise KeyboardInterrupt


def main() -> None:
    for each in _ENDINGS:
        signal.signal(each, _stop)
    print("Starting a practice cluster on this machine ...", flush=True)
    with (
        suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="gpuwarden-playground-") as name,
        practice_cluster(folder := Path(name)) as cluster,
    ):
        (folder / "kubeconfig").symlink_to(cluster.plane.kubeconfig)
        settings = {
            "KUBECONFIG": shlex.quote(str(folder / "kubeconfig")),
            "KUBECACHEDIR": shlex.quote(str(folder / "cache")),
            "PATH": f'{shlex.quote(str(_install_commands(folder)))}:"$PATH"',
        }
        print("It is ready. Paste these lines into a second terminal, and follow docs/tutorial.md there.\n")
        print(f"cd {shlex.quote(str(ROOT))}")
        print(*(f"export {key}={value}" for key, value in settings.items()), sep="\n")
        print("\nCtrl-C here stops the cluster, and removes it.", flush=True)
        while True:
            cluster.step()


if __name__ == "__main__":
    main()
