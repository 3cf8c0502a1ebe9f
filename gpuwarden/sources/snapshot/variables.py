"""The variables that a snapshot keeps, of containers and of ClusterPolicy."""

import hmac
import secrets
from collections.abc import Collection
from typing import Any

from gpuwarden.evidence.masking import MASK, masked
from gpuwarden.sources.snapshot.fields import present
from kubeio.objects import Json, dig, listed

OF_THE_PLUGIN = ("DEVICE_LIST_STRATEGY", "NVIDIA_VISIBLE_DEVICES", "PASS_DEVICE_SPECS")

# It is never stored, so nobody can test a guess against a digest.
_KEY = secrets.token_bytes()


def variables(env: Any, names: Collection[str]) -> list[Json]:
    return [
        present({"name": name, "value": sealed(name, value) if isinstance(value, str) else None})
        for name, value in ((dig(each, "name"), dig(each, "value")) for each in listed(env))
        if name in names
    ]


def sealed(name: str, value: str) -> str:
    """Masked. The checks compare values, so two that are masked stay equal only if they were."""
    if masked(f"{name}={value}") == f"{name}={value}":
        return value
    digest = hmac.digest(_KEY, value.encode(errors="replace"), "sha256").hex()[:12]
    # The config's `agentUrl` is valid only with this start.
    return f"{'http://' * value.startswith('http://')}{MASK}{digest}"
