"""Runs `gpuwarden` as a user would, and shows the command with its output."""

import os
import shlex
import subprocess
from subprocess import DEVNULL, PIPE, STDOUT

from rich.console import Console
from rich.text import Text

from dev.control_plane import ControlPlane
from dev.tools import own_command


def run(plane: ControlPlane, console: Console, *arguments: str, expected_exit: int = 0) -> str:
    env = {**os.environ, "KUBECONFIG": str(plane.kubeconfig), "COLUMNS": str(console.width)}
    command = [str(own_command("gpuwarden")), *arguments]
    done = subprocess.run(command, env=env, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, text=True)
    console.print(Text(f"$ gpuwarden {shlex.join(arguments)}", "bold"))
    console.print(Text.from_ansi(done.stdout), soft_wrap=True)
    if done.returncode != expected_exit:
        raise RuntimeError(f"gpuwarden {arguments[0]} exited with {done.returncode}")
    return done.stdout
