"""What was importable from the released wheel still is."""

import subprocess
from importlib import import_module
from operator import attrgetter

import pytest

from dev.tools import ROOT
from webhook.moved import MOVED

LINES = (ROOT / "tests" / "released" / "public-names.txt").read_text().splitlines()[1:]


def test_every_public_name_is_at_its_old_path():
    missing = []
    for path, *names in map(str.split, LINES):
        module = import_module(path)
        for name in names:
            try:
                attrgetter(name)(module)
            except AttributeError:
                missing.append(f"{path}:{name}")
    assert (len(LINES) > 100, missing) == (True, [])


def test_an_old_path_gives_the_same_objects():
    assert import_module("webhook.cli").main is import_module("gpuwarden.cli").main


def test_a_module_that_never_was_is_not_found():
    with pytest.raises(ModuleNotFoundError, match=r"webhook\.fleet\.nothing"):
        import_module("webhook.fleet.nothing")


def test_nothing_of_ours_uses_an_old_path():
    old = "|".join(path.replace(".", r"\.") for path in MOVED if "*" not in path)
    folders = ("certs", "charts", "dev", "docs", "gpulabels", "gpuwarden", "kubeio", "nodeagent", "webhook")
    search = ["grep", "-rlIE", rf"({old})\b", *folders, "pyproject.toml"]
    assert subprocess.run(search, cwd=ROOT, capture_output=True, text=True).stdout == "webhook/moved.py\n"
