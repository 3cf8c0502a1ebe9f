"""Seeded label writes of every kind of writer, many of them ones that no real writer would send."""

import random
from dataclasses import dataclass

from dev.control_plane import NODES
from dev.races.writers import CC_PAUSE, DRIVER_PAUSE, MIG_CONFIG, MIG_PAUSE, UPGRADE_STATE, VGPU_PAUSE, deploy
from dev.reviews import account_user
from dev.writes import warnings_of
from kubeio.client import PatchType
from kubeio.errors import ApiError
from webhook.guard.hook import guard_write
from webhook.review import LabelWrite

OWN_PAUSE = {
    "gpu-operator": None,
    "nvidia-driver": DRIVER_PAUSE,
    "nvidia-mig-manager": MIG_PAUSE,
    "nvidia-vgpu-device-manager": VGPU_PAUSE,
    "nvidia-cc-manager": CC_PAUSE,
}
_PAUSES = [MIG_PAUSE, VGPU_PAUSE, CC_PAUSE, DRIVER_PAUSE]
_DEPLOY = deploy("driver device-plugin sandbox-validator vgpu-device-manager client own.operand")
_SETTINGS = ["true", "false", "canary", "a_b", "a-_b", "x" * 20, "x" * 40, "pre-installed", f"x{MIG_PAUSE}"]
_OTHER_LABELS = {
    MIG_CONFIG: [None, "", "all-disabled", "all-1g.10gb"],
    UPGRADE_STATE: [None, "", "upgrade-done", "upgrade-required", "drain-required"],
    "nvidia.com/mig.config.state": [None, "pending", "success"],
    "zone": [None, "a", DRIVER_PAUSE],
}


@dataclass(frozen=True)
class Case:
    """One node, and one write to it."""

    account: str
    live: dict
    sent: dict

    def by_python(self, config):
        return guard_write(account_user(self.account), LabelWrite(self.live, self.sent), config)


def _value(chance, own):
    if chance.random() < 0.6:
        return chance.choice([None, "", "false", "true", "true", own or "true", chance.choice(_PAUSES)])
    words = chance.sample(_PAUSES, chance.randrange(3)) + chance.sample(_SETTINGS, chance.randrange(2))
    chance.shuffle(words)
    return "_".join(words)[:63].rstrip("_-")


def _pair(chance, own, is_plain):
    if is_plain:
        return chance.choice([("true", own), (own, "true"), (None, "" if own else "true"), ("true", "true")])
    live = _value(chance, own)
    return live, live if chance.random() < 0.2 else _value(chance, own)


def random_cases(count, seed):
    """Writes that are plain but for one label find a condition that lets too much go by."""
    chance = random.Random(seed)
    for _ in range(count):
        account = chance.choice(list(OWN_PAUSE))
        plain_share = chance.choice([0, 0.8, 1])
        pairs = {
            key: _pair(chance, OWN_PAUSE[account], chance.random() < plain_share)
            for key in chance.sample(_DEPLOY, chance.randint(1, len(_DEPLOY)))
        }
        for key, values in _OTHER_LABELS.items():
            if chance.random() < 0.25:
                pairs[key] = chance.choice(values), chance.choice(values)
        live, sent = (
            {k: pair[side] for k, pair in pairs.items() if pair[side] is not None} for side in (0, 1)
        )
        yield Case(account, live, sent)


def send(client, node, case, dry_run=True):
    """The status, the metadata that would be stored, and the warnings."""
    patch = [{"op": "add", "path": "/metadata/labels", "value": case.sent}]
    try:
        response = client.request(
            "PATCH",
            f"{NODES}/{node}",
            params={"dryRun": "All"} if dry_run else {},
            body=patch,
            headers={"Content-Type": PatchType.JSON},
        )
    except ApiError as error:
        return error.status, {}, ()
    return response.status, response.json()["metadata"], warnings_of(response)
