"""`gpuwarden check`"""

import json
from typing import IO, Any

import click
import msgspec

from gpuconfig.outcomes import Outcome
from gpuconfig.settings.config import Config
from gpuwarden.commands.options import config_option
from gpuwarden.commands.output import formats_option
from gpuwarden.manifests import ManifestError, as_reviews, failure_rules_in, objects_in
from kubeio.commands import CommandError
from kubeio.documents import DocumentError, load_documents, read_limited
from kubeio.logs import configure_logging, printable, shown
from webhook.findings import Verdict
from webhook.hooks import build_hooks, route_of
from webhook.inject.claims import finder_among
from webhook.inject.facts import Facts
from webhook.inject.hook import UNREADABLE
from webhook.review import MAX_REVIEW_BYTES, BadReviewError, Request, parse_review
from webhook.telemetry import describe

_FORMAT_VERSION = 1


@click.command()
@click.option(
    "-f",
    "--file",
    type=click.File("rb"),
    default="-",
    help="The file to judge, in JSON or YAML. Default: stdin.",
)
@formats_option("text")
@click.option(
    "-n", "--namespace", default="default", show_default=True, help="The namespace of a pod that names none."
)
@config_option
def check(file: IO[bytes], output: str, namespace: str, config: Config) -> None:
    """Judge saved AdmissionReviews, or the manifests of pods and their controllers, with no cluster.

    Exits 1 if one would be denied, and 2 if one cannot be read.
    """
    configure_logging()
    judged = []
    try:
        documents = load_documents(read_limited(file, MAX_REVIEW_BYTES))
        find = finder_among(objects_in(documents), namespace)
        rules = failure_rules_in(documents)
        facts = Facts(lambda _namespace, job: rules.get(job.uid, ()), finder=lambda: find)
        hooks = build_hooks(config, facts=facts)
        for request in _as_requests(documents, namespace):
            verdict = hooks[route_of(request, config)].judge(request)
            if unreadable := [each.finding for each in verdict.rulings if each.finding.rule == UNREADABLE]:
                raise ManifestError(f"{shown(request.subject)} is not a valid pod: {unreadable[0].message}")
            judged.append((request, verdict))
    except (DocumentError, BadReviewError, ManifestError) as error:
        raise CommandError(f"{getattr(file, 'name', '<stdin>')}: {error}", 2) from error
    for request, verdict in judged:
        click.echo(_as_json(request, verdict) if output == "json" else _as_text(request, verdict))
    raise SystemExit(1 if any(verdict.outcome is Outcome.DENIED for _, verdict in judged) else 0)


def _as_requests(documents: list[Any], namespace: str) -> list[Request]:
    reviews = as_reviews(documents, namespace)
    try:
        return [parse_review(msgspec.json.encode(review)) for review in reviews]
    except (TypeError, UnicodeEncodeError, RecursionError) as error:
        raise DocumentError(f"holds what no review can: {error}") from error


def _as_json(request: Request, verdict: Verdict) -> str:
    report = {
        "version": _FORMAT_VERSION,
        "kind": request.kind.kind,
        "name": request.subject,
        "namespace": request.namespace or None,
        "user": request.user_info.username,
        "writer": verdict.writer,
        "allowed": verdict.outcome is not Outcome.DENIED,
        "outcome": verdict.outcome,
        "findings": [describe(ruling) for ruling in verdict.rulings],
        "patch": verdict.patch,
    }
    return json.dumps(report, indent=2)


def _as_text(request: Request, verdict: Verdict) -> str:
    user = request.user_info.username
    origin = f"in {request.namespace}" if request.kind.kind == "Pod" else f"written by {user}"
    lines = [f"{verdict.outcome}: {request.kind.kind} {request.subject}, {origin} ({verdict.writer})"]
    for ruling in verdict.rulings:
        lines.append(f"  {ruling.text}")
        for change in ruling.finding.patch if ruling.outcome is Outcome.INJECTED else ():
            value = f" {json.dumps(change['value'])}" if "value" in change else ""
            lines.append(f"    {change['op']} {change['path']}{value}")
    return "\n".join(map(printable, lines))
