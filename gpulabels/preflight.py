"""What the webhook, which injects the preflight check, and the check itself must agree on."""

AGENT_URL = "http://gpuwarden-agent.gpuwarden.svc:9440"
GPU_FAILED = 42
# The seconds for which the check waits on a failed GPU before it exits with that code.
FAILURE_WAIT_VARIABLE = "GPUWARDEN_FAILURE_WAIT_SECONDS"
WAIT_ANNOTATION = "gpuwarden.dev/preflight-wait"
FOREVER = "forever"
LONGEST_PREFLIGHT_WAIT = 7 * 86400


def is_wait(text: str) -> bool:
    is_number = text.isascii() and text.isdigit() and len(text) < 10
    return text == FOREVER or (is_number and int(text) <= LONGEST_PREFLIGHT_WAIT)
