"""The log line and the metrics of a review. Metric labels come from closed sets only."""

import logging
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version

from prometheus_client import Counter, Histogram, Info

from gpuconfig.outcomes import Outcome
from kubeio.logs import shorten
from webhook.findings import Ruling, Verdict
from webhook.review import Request
from webhook.series import BAD_REQUEST_CODES, PROBE_SERIES, review_series, rule_series

log = logging.getLogger(__name__)

_LONGEST_LOGGED = 320
_MOST_LOGGED_FINDINGS = 50

BUILD = Info("gpuwarden_build", "1 for the running version.")
REVIEWS = Counter(
    "gpuwarden_reviews", "Reviews answered, by their strongest outcome.", ["hook", "writer", "outcome"]
)
FINDINGS = Counter("gpuwarden_rule_reviews", "Reviews in which a rule fired.", ["writer", "rule", "outcome"])
HELD_BACK = Counter(
    "gpuwarden_rule_held_back",
    "Reviews in which a rule only warned, and would have done more if it were enforced. "
    "Dry runs are left out.",
    ["writer", "rule", "if_enforced"],
)
BAD_REQUESTS = Counter("gpuwarden_bad_requests", "Requests refused before any rule ran.", ["code"])
LATENCY = Histogram(
    "gpuwarden_review_duration_seconds",
    "From reading a review's body to its encoded answer.",
    ["hook"],
    buckets=(0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 0.5, 1, 2),
)


# Their values come from closed sets, and `labels` checks and locks anew at each call.
_reviews, _findings, _latency = cache(REVIEWS.labels), cache(FINDINGS.labels), cache(LATENCY.labels)


def start_series(kind_by_route: Mapping[str, str]) -> None:
    BUILD.info({"component": "webhook", "version": version("gpuwarden")})
    for route, kind in kind_by_route.items():
        LATENCY.labels(route)
        for writer, outcome in review_series(kind):
            REVIEWS.labels(route, writer, outcome)
    for writer, rule, strongest in rule_series():
        FINDINGS.labels(writer, rule, Outcome.WARNED)
        if strongest is not Outcome.WARNED:
            FINDINGS.labels(writer, rule, strongest)
            HELD_BACK.labels(writer, rule, strongest)
    FINDINGS.labels(*PROBE_SERIES)
    for code in BAD_REQUEST_CODES:
        BAD_REQUESTS.labels(code)


def count_review(route: str, verdict: Verdict, is_dry_run: bool) -> None:
    _reviews(route, verdict.writer, verdict.outcome).inc()
    if not verdict.rulings:
        return
    for rule, outcome in {(ruling.finding.rule, ruling.outcome) for ruling in verdict.rulings}:
        _findings(verdict.writer, rule, outcome).inc()
    if not is_dry_run:
        warned = (ruling.finding for ruling in verdict.having(Outcome.WARNED))
        for rule, enforced in {(each.rule, each.enforced) for each in warned}:
            if enforced is not Outcome.WARNED:
                HELD_BACK.labels(verdict.writer, rule, enforced).inc()


def log_review(route: str, request: Request, verdict: Verdict, seconds: float) -> None:
    _latency(route).observe(seconds)
    if not verdict.rulings:
        return
    subject = "/".join(filter(None, [request.namespace, request.subject]))
    log.info(
        verdict.outcome,
        extra={
            request.kind.kind.lower(): _bounded(subject),
            "writer": verdict.writer,
            "user": _bounded(request.user_info.username),
            "uid": request.uid,
            "dryRun": bool(request.dry_run),
            "findings": [describe(ruling) for ruling in verdict.rulings[:_MOST_LOGGED_FINDINGS]],
        },
    )


def describe(ruling: Ruling) -> dict[str, str | None]:
    finding, change = ruling.finding, ruling.finding.change
    values = {"key": change.key, "live": change.live, "sent": change.sent} if change else {}
    return {
        "rule": finding.rule,
        "outcome": ruling.outcome,
        "ifEnforced": finding.enforced,
        **{name: value and _bounded(value) for name, value in values.items()},
        "message": finding.message,
    }


def _bounded(text: str) -> str:
    return shorten(text, _LONGEST_LOGGED)
