"""What `explain` tells of a node in sentences, as fields for a script."""

from collections.abc import Iterator

from gpulabels import keys
from gpulabels.agent import OWN_CONDITIONS
from gpulabels.controller import HANDS_OFF_ANNOTATION
from gpulabels.settings import STATE_KEY_OF
from gpuwarden.audit.facts import condition_facts, hold_facts
from gpuwarden.fleet.fleet import NodeView
from gpuwarden.fleet.quarantine import CORDON, awaits_release, seems_closed_by
from gpuwarden.objects.controller_record import record_on
from gpuwarden.objects.node import Node
from gpuwarden.objects.rollout_record import rollout_on
from gpuwarden.views.repairs import repairs_among
from gpuwarden.views.times import in_json, stamp
from kubeio.objects import Json


def node_fields(view: NodeView) -> Json:
    node = view.node
    return {
        "serves": view.service.serves,
        "taints": [each._asdict() for each in node.taints],
        "pauses": list(map(hold_facts, view.holds)),
        "config": list(_configs(node)),
        "upgradeState": node.labels.get(keys.UPGRADE_STATE) or None,
        "agent": [
            condition_facts(name, each) | {"since": stamp(each.since), "heartbeat": stamp(each.heartbeat)}
            for name in OWN_CONDITIONS
            if (each := node.conditions.get(name))
        ],
        "controller": _of_controller(node),
    }


def _configs(node: Node) -> Iterator[Json]:
    for key, state_key in {**STATE_KEY_OF, keys.PLUGIN_CONFIG: ""}.items():
        desired, state = node.labels.get(key), node.labels.get(state_key)
        if desired is not None or state is not None:
            yield {"key": key, "desired": desired, "state": state}


def _of_controller(node: Node) -> Json:
    record, how, rollout = record_on(node), seems_closed_by(node), rollout_on(node)
    closure = {
        "method": "cordon" if how == CORDON else "taint",
        "effect": None if how == CORDON else how,
        "at": record.closed and in_json(record.closed.at),
        "awaitsRelease": bool(awaits_release(node)),
    }
    return {
        "closed": closure if how else None,
        "reopenedAt": stamp(record.reopened_at),
        "repair": next(iter(repairs_among([node])), None),
        "rollout": {"stage": rollout.stage, "labels": rollout.target}
        if rollout and rollout.is_open
        else None,
        "startupTaint": node.has_startup_taint,
        "startupTaintRemovedAt": record.opened and in_json(record.opened.at),
        "lifts": [{"pause": each.pause, "at": in_json(each.at)} for each in record.lifts],
        "handsOff": HANDS_OFF_ANNOTATION in node.annotations,
    }
