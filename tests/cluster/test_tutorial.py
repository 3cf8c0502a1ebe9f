"""The tutorial's own commands, in order, against the playground. Each must print what the page shows."""

import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil

from dev.processes import Process
from dev.tools import ROOT

PAGE = (ROOT / "docs/tutorial.md").read_text()
# Those that the page tells its reader to run again.
REPEATABLE = re.compile(r"gpuwarden (status|report|repair|history)\b")


def steps():
    for block in re.findall(r"(?ms)^```console\n(.*?)^```", PAGE):
        for step in re.split(r"(?m)^\$ ", block.replace("\\\n", ""))[1:]:
            command, _, shown = step.partition("\n")
            yield command, shown


def squeezed(text):
    return "".join(" ".join(line.split()) + "\n" for line in text.splitlines() if line.strip())


def shows(shown, printed):
    """Alone on a line, `...` stands for any lines. Within one, it stands for any part of it."""
    lines = squeezed(shown).splitlines(keepends=True)
    parts = (
        "(?:.*\n)*" if each == "...\n" else ".*".join(map(re.escape, each.split("..."))) for each in lines
    )
    return bool(re.fullmatch("".join(parts), squeezed(printed)))


@contextmanager
def playground(folder):
    """Yields a function that runs a command in the reader's second terminal."""
    (scratch := folder / "t").mkdir()
    (home := folder / "home").mkdir()
    process = Process([sys.executable, "-m", "dev.playground"], folder / "log", {"TMPDIR": str(scratch)})

    def run(command):
        pasted = re.findall("(?m)^(?:cd|export) .*", process.output())
        return subprocess.run(
            ["/bin/sh", "-c", "\n".join([*pasted, f"{command} 2>&1"])],
            cwd=home,
            env={"PATH": "/usr/bin:/bin", "HOME": str(home)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=180,
        )

    try:
        process.wait_until(lambda: "Ctrl-C" in process.output(), "the playground", timeout=300)
        yield run
        children = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.popen.send_signal(signal.SIGINT)
        process.popen.wait(60)
    assert process.popen.returncode == 0, process.output()
    assert psutil.wait_procs(children, timeout=10)[1] == []
    assert [*scratch.iterdir(), *home.iterdir()] == []


def test_the_page_is_compared_line_by_line():
    assert shows("...\na ... c\n", "x\ny\n  a  b  c \n")
    assert not shows("a ... c\n", "x\na b c\n")
    assert not shows("a ... c\n", "a b\nb c\n")
    assert not shows("...\nb\n...\na\n", "a\nb\n")


def test_a_reader_sees_what_the_page_shows_and_nothing_is_left_behind(tmp_path_factory):
    walk = list(steps())
    assert len(walk) == PAGE.count("\n$ ") > 20
    # A short name, since the path of a socket is limited.
    with playground(tmp_path_factory.mktemp("walk")) as run:
        for command, shown in walk:
            deadline = time.monotonic() + (120 if REPEATABLE.match(command) else 0)
            while not shows(shown, (done := run(command)).stdout):
                assert time.monotonic() < deadline, f"$ {command}\n{done.stdout}"
                time.sleep(1)
            assert done.returncode == int(shown.startswith("Error")), f"$ {command}\n{done.stdout}"
            print(f"{time.strftime('%X')} $ {command}\n{done.stdout}")

        mistyped = run("fail-gpu cpu-1")
        assert mistyped.returncode == 2
        assert "the GPU nodes are gpu-1, gpu-2, gpu-3, gpu-4" in mistyped.stdout
        # The chart's notes recommend it.
        assert "POD LOGS: gpuwarden-test\nok " in run("helm test gpuwarden -n gpuwarden --logs").stdout
