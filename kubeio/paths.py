"""Lists of files, as in `KUBECONFIG`."""

import os
from pathlib import Path


def existing_files(paths: str) -> list[Path]:
    """In the list's order. kubectl too passes over those that are absent."""
    # pathlib would raise where the user has no home, or may not look into it.
    names = [paths] if os.path.exists(paths) else paths.split(os.pathsep)  # noqa: PTH110
    return [Path(name) for name in map(os.path.expanduser, names) if os.path.exists(name)]  # noqa: PTH110
