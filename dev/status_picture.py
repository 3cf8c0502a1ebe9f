"""The README's picture: the real `gpuwarden status` on a fleet in a file, drawn as a terminal."""

import io
import json
import re
import subprocess
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from rich.console import CONSOLE_SVG_FORMAT, Console  # type: ignore[attr-defined]
from rich.terminal_theme import MONOKAI
from rich.text import Text

from dev import machines
from dev.fleet_objects import operand_pods, serving_node, waiting
from dev.operator_objects import cluster_policy
from dev.tools import ROOT, own_command
from kubeio.objects import Json

PICTURE = ROOT / "docs" / "images" / "status.svg"
_COLUMNS = 96
# A fleet in a file is judged as of its nodes' last heartbeat.
_NOW = datetime(2026, 6, 1, 12, tzinfo=UTC)
_POOL, _PLUGIN = "karpenter.sh/nodepool", "nvidia.com/gpu.deploy.device-plugin"
_FAILED, _CRASHING, _PAUSED = "training-07", "training-19", ("inference-03", "inference-11")


def _node(name: str) -> Json:
    labels = {_POOL: name.partition("-")[0], "nvidia.com/mig.config": "all-disabled"}
    if name in _PAUSED:
        labels[_PLUGIN] = "paused-for-driver-upgrade"
    node = serving_node(name, labels, {} if name in (_CRASHING, *_PAUSED) else None)
    node["status"]["conditions"][0]["lastHeartbeatTime"] = machines.stamp(_NOW)
    if name == _FAILED:
        verdict = machines.judged(name, "boot", _NOW - timedelta(hours=1), _NOW, "reboot")
        node["status"]["conditions"] += verdict["status"]["conditions"]
        node["metadata"]["annotations"] = verdict["metadata"]["annotations"]
    return node


def _pods(name: str) -> list[Json]:
    if name == _CRASHING:
        held: Json = {"init": {"state": {"running": {}}}}
        crashing = {"main": waiting("CrashLoopBackOff", 41)}
        return operand_pods(name, driver=crashing, container_toolkit=held, device_plugin=held)
    return operand_pods(name, device_plugin=None if name in _PAUSED else {})


def _fleet() -> Iterator[Json]:
    yield cluster_policy({})
    for pool, size in (("inference", 16), ("training", 32)):
        for name in (f"{pool}-{number:02}" for number in range(size)):
            yield _node(name)
            yield from _pods(name)


def status_picture() -> str:
    shown = subprocess.run(
        [own_command("gpuwarden"), "status", "-f", "-"],
        input=json.dumps({"kind": "List", "items": list(_fleet())}),
        env={"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": str(_COLUMNS), "PYTHONUTF8": "1"},
        capture_output=True,
        encoding="utf-8",
        check=True,
    )
    console = Console(file=io.StringIO(), record=True, width=_COLUMNS)
    console.print(Text.from_ansi(shown.stdout.rstrip()))
    # rich's template loads a font from another host.
    template = re.sub(r"(?s)@font-face \{\{.*?\}\}\s*|<!--.*?-->\s*|Fira Code, ", "", CONSOLE_SVG_FORMAT)
    template = template.replace("font-family: arial", "font-family: sans-serif")
    return console.export_svg(title="gpuwarden status", theme=MONOKAI, code_format=template, unique_id="s")


if __name__ == "__main__":
    PICTURE.write_text(status_picture(), encoding="utf-8")
