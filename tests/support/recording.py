"""Runs `history` and `report`, and reads what the webhook has recorded."""

import json

from click.testing import CliRunner

from gpuwarden.cli import main


def run(kubeconfig, *arguments):
    """As into a pipe. pytest's workers may inherit a COLUMNS."""
    words = [*arguments, f"--kubeconfig={kubeconfig}"]
    return CliRunner().invoke(main, words, env={"COLUMNS": None}, catch_exceptions=False)


def in_json(kubeconfig, *arguments):
    result = run(kubeconfig, *arguments, "-o", "json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def counts(plane, *flags):
    rules = in_json(plane.kubeconfig, "report", *flags)["rules"]
    return {(row["rule"], row["writer"], row["outcome"], row["ifEnforced"]): row["count"] for row in rules}


def events(plane, node):
    selector = {"fieldSelector": f"involvedObject.name={node}"}
    return list(plane.admin.items("/api/v1/namespaces/default/events", selector))
