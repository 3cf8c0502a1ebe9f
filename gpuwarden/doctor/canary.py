"""Does `enforceOn` select any node? If not, every label rule only warns, and nothing else says so."""

from collections.abc import Iterable

from gpulabels.keys import Labels
from gpuwarden.doctor.dry_runs import selected
from gpuwarden.doctor.installation import RegisteredHook, as_selector
from gpuwarden.doctor.results import CheckResult, Status
from kubeio.client import Client
from kubeio.objects import NODES
from webhook.hooks import MUTATE_PODS

CANARY = "enforceOn"


def check_canary(client: Client, enforce_on: Labels, hooks: Iterable[RegisteredHook]) -> CheckResult:
    if not (hook := next((hook for hook in hooks if hook.route != MUTATE_PODS), None)):
        return CheckResult(CANARY, Status.SKIPPED, "the guard and the policy are turned off")
    selector = ",".join(filter(None, [hook.selector("objectSelector"), as_selector(enforce_on)]))
    if node := next(selected(client, NODES, selector), None):
        message = (
            f"label rules are enforced on nodes with {selector}, such as {node['name']}, and warn elsewhere"
        )
        return CheckResult(CANARY, Status.OK, message)
    return CheckResult(CANARY, Status.WARNING, f"no node has {selector}, so every label rule only warns")
