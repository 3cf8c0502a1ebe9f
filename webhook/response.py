"""A verdict as the AdmissionReview that the API server expects."""

from typing import Any

import msgspec

from gpuconfig.outcomes import Outcome
from webhook.findings import Verdict

# The API server passes on only the first 4,096 characters of a request's warnings.
_MOST_WARNINGS = 100


def denial_message(verdict: Verdict) -> str:
    return "; ".join(ruling.text for ruling in verdict.having(Outcome.DENIED))


def encode_response(uid: str, verdict: Verdict) -> bytes:
    denied = verdict.outcome is Outcome.DENIED
    response: dict[str, Any] = {"uid": uid, "allowed": not denied}
    if denied:
        code, reason = (409, "Conflict") if verdict.conflict else (403, "Forbidden")
        response["status"] = {"code": code, "reason": reason, "message": denial_message(verdict)}
    elif patch := verdict.patch:
        response |= {"patchType": "JSONPatch", "patch": msgspec.json.encode(patch)}  # bytes become base64
    if warned := verdict.having(Outcome.WARNED, Outcome.REPAIRED):
        response["warnings"] = [f"gpuwarden: {ruling.text}" for ruling in warned[:_MOST_WARNINGS]]
    if verdict.rulings:
        response["auditAnnotations"] = {
            outcome.value: ",".join(sorted({ruling.finding.rule for ruling in verdict.having(outcome)}))
            for outcome in dict.fromkeys(ruling.outcome for ruling in verdict.rulings)
        }
    return msgspec.json.encode(
        {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
    )
