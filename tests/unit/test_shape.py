"""What import-linter cannot hold the shipped code to."""

import ast
from collections import Counter

from dev.tools import ROOT

PACKAGES = ("certs", "gpuconfig", "gpulabels", "gpuwarden", "kubeio", "nodeagent", "webhook")
MODULES = [path for name in PACKAGES for path in (ROOT / name).rglob("*.py") if path.stem != "__init__"]


def test_no_folder_has_more_than_25_modules():
    assert max(Counter(path.parent for path in MODULES).values()) <= 25


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text()) for path in MODULES)
    names = Counter(each.name for tree in trees for each in ast.walk(tree) if isinstance(each, ast.ClassDef))
    assert (len(names) > 100, [name for name, count in names.items() if count > 1]) == (True, [])
