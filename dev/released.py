"""The latest release, as this repository's history holds it."""

import subprocess
from pathlib import Path

from dev.tools import ROOT

COMMIT, VERSION = "367a5a1", "0.1.0"


def unpack_release(folder: Path) -> bool:
    """False if the history lacks it, as in a shallow clone."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", COMMIT], capture_output=True)
    if not archive.returncode:
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return not archive.returncode
