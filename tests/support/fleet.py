"""Runs `audit`, `explain` and `unpause` as a user does, on objects in the shape that kubectl prints."""

import json

from click.testing import CliRunner

from dev.operator_objects import CONTAINER_NODE
from gpuwarden.cli import main


def gpuwarden(*arguments, stdin=None, kubeconfig=None, columns=400):
    env = {"COLUMNS": str(columns)} | ({"KUBECONFIG": str(kubeconfig)} if kubeconfig else {})
    return CliRunner().invoke(main, list(map(str, arguments)), input=stdin, env=env, catch_exceptions=False)


def node(name, labels=None, *conditions):
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": CONTAINER_NODE | (labels or {})},
        "status": {"conditions": list(conditions)},
    }


def kubectl_list(*objects):
    return json.dumps({"apiVersion": "v1", "items": objects, "kind": "List"}, indent=4)


def found(result):
    """Rule to its severity and the names of its objects."""
    return {
        group["rule"]: (group["severity"], [item["name"] for item in group["items"]])
        for group in json.loads(result.stdout)["findings"]
    }


def assert_one_line(result, words):
    assert (result.exit_code, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    assert words in line


def saved_audit(*objects, flags=()):
    return gpuwarden("audit", "-f", "-", "-o", "json", *flags, stdin=kubectl_list(*objects))


def findings(*objects, flags=()):
    """Each as `severity rule name: message`."""
    report = json.loads(saved_audit(*objects, flags=flags).stdout)
    return [
        f"{item['severity']} {group['rule']} {item['name']}: {item['message']}"
        for group in report["findings"]
        for item in group["items"]
    ]


def cures(*objects):
    return [
        item["command"]
        for group in json.loads(saved_audit(*objects).stdout)["findings"]
        for item in group["items"]
    ]


def first_line(*objects):
    """Of `explain`, for the node `a`."""
    return gpuwarden("explain", "a", "-f", "-", stdin=kubectl_list(*objects)).stdout.splitlines()[0]


def changed(item, **parts):
    """A copy with these fields of `metadata`, `spec` or `status` replaced."""
    return item | {part: item.get(part, {}) | fields for part, fields in parts.items()}
