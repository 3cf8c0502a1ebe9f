"""No command goes on with old facts after its watch has died."""

import subprocess
import sys

import pytest

from dev.nvml import StandIn
from dev.processes import free_port

WITH_WATCH = """
import nodeagent.cli, nodeagent.node_watch
nodeagent.node_watch.list_and_watch = lambda *_, **__: {watch}
nodeagent.cli.main()
"""


@pytest.mark.parametrize("watch", ["(1 / 0 for _ in 'x')", "()"], ids=["breaks", "returns"])
@pytest.mark.parametrize("command", ["run", "validate", "config-sync"])
def test_a_watch_that_ends_takes_its_process_down(plane, tmp_path, command, watch):
    env = {
        "KUBECONFIG": str(plane.kubeconfig),
        "NODE_NAME": "absent",
        "OUTPUT_DIR": str(tmp_path),
        "CONFIG_FILE_SRCDIR": str(tmp_path),
        "CONFIG_FILE_DST": str(tmp_path / "config.yaml"),
        "SEND_SIGNAL": "false",
    }
    places = [
        "--host=127.0.0.1",
        f"--port={free_port()}",
        f"--state-dir={tmp_path}",
        *StandIn(tmp_path).flags,
    ]
    places.append(f"--pod-resources-socket={tmp_path / 'none'}")
    program = [sys.executable, "-c", WITH_WATCH.format(watch=watch), command]
    done = subprocess.run(
        program + places * (command == "run"), env=env, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 1 and "Error: " not in done.stderr.replace("ZeroDivisionError: ", "")
    assert ("a background task broke" in done.stderr) == ("1 / 0" in watch)
