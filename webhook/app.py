"""The HTTP routes: reviews go to their hooks, and Flask answers the probes, the metrics and all errors."""

import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import msgspec
from flask import Flask, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from werkzeug.exceptions import BadRequest, HTTPException, MethodNotAllowed

from webhook.body import with_body
from webhook.findings import Verdict
from webhook.hooks import Hook
from webhook.response import encode_response
from webhook.review import BadReviewError, Request, parse_review
from webhook.telemetry import BAD_REQUESTS, count_review, log_review, start_series

_JSON = "application/json"

OnReview = Callable[[str, Request, Verdict], None]


def create_app(
    hooks: Mapping[str, Hook],
    is_ready: Callable[[], bool] = lambda: True,
    on_review: OnReview = lambda route, request, verdict: count_review(route, verdict, bool(request.dry_run)),
) -> Flask:
    start_series({route: hook.kind for route, hook in hooks.items()})
    app = Flask(__name__, static_folder=None)
    app.wsgi_app = partial(_answer_reviews, hooks, on_review, app.wsgi_app)  # type: ignore[method-assign]

    @app.get("/healthz")
    def healthz() -> Response:
        return Response("ok\n", mimetype="text/plain")

    @app.get("/readyz")
    def readyz() -> Response:
        text, status = ("ok\n", 200) if is_ready() else ("no trusted certificate yet\n", 503)
        return Response(text, status, mimetype="text/plain")

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(), content_type=CONTENT_TYPE_LATEST)

    app.register_error_handler(HTTPException, _refuse)
    return app


def _answer_reviews(
    hooks: Mapping[str, Hook],
    on_review: OnReview,
    others: WSGIApplication,
    environ: WSGIEnvironment,
    start: StartResponse,
) -> Iterable[bytes]:
    """A middleware, because Flask's routing and request objects would add a quarter to a review's cost."""
    route = environ["PATH_INFO"]
    if route not in hooks:
        return others(environ, start)
    try:
        answer = _review(route, hooks[route], on_review, environ)
    except HTTPException as error:
        return _refuse(error)(environ, start)
    start("200 OK", [("Content-Type", _JSON), ("Content-Length", str(len(answer)))])
    return [answer]


def _review(route: str, hook: Hook, on_review: OnReview, environ: WSGIEnvironment) -> bytes:
    if environ["REQUEST_METHOD"] != "POST":
        raise MethodNotAllowed(description="a review must be sent with POST")
    started = time.perf_counter()
    review, verdict, answer = with_body(environ, partial(_judged, hook))
    on_review(route, review, verdict)
    log_review(route, review, verdict, time.perf_counter() - started)
    return answer


def _judged(hook: Hook, body: bytes | bytearray) -> tuple[Request, Verdict, bytes]:
    try:
        review = parse_review(body)
        verdict = hook.judge(review)
    except BadReviewError as error:
        raise BadRequest(str(error)) from error
    return review, verdict, encode_response(review.uid, verdict)


def _refuse(error: HTTPException) -> Response:
    BAD_REQUESTS.labels(error.code).inc()
    return Response(msgspec.json.encode({"error": error.description}) + b"\n", error.code, content_type=_JSON)
