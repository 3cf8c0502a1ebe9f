"""Gives the Python processes that a test starts another clock, or another limit of time."""

import os
import tempfile
import textwrap
from contextlib import contextmanager
from pathlib import Path

import pytest


@contextmanager
def children_run_first(*snippets):
    """Each Python process that starts within the block runs this code, and exits if it raises."""
    code = textwrap.indent("\n".join(snippets), "    ")
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        # Python itself would print the error and go on.
        guarded = f"try:\n{code}\nexcept Exception as error:\n    raise SystemExit(repr(error))\n"
        (Path(folder) / "sitecustomize.py").write_text(guarded)
        patch.setenv("PYTHONPATH", folder, prepend=os.pathsep)
        yield


def constant(dotted_name, value):
    """The code that changes a module's constant, which must exist."""
    module = dotted_name.rpartition(".")[0]
    return f"import {module}\ndel {dotted_name}\n{dotted_name} = {value!r}"


class SharedSeconds:
    """A number that the test sets, and that the expression `code` reads in another process."""

    def __init__(self, file):
        self._file = file
        self.code = f"int(__import__('pathlib').Path({str(file)!r}).read_text())"
        self.set(0)

    def set(self, seconds):
        self.value = seconds
        (draft := self._file.with_suffix(".next")).write_text(str(seconds))
        draft.replace(self._file)
