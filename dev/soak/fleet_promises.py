"""Holds the controller, `audit` and `unpause` to what they promise, against what the soak really did."""

from collections.abc import Iterator

from dev.races.writers import Snapshot
from dev.soak.aftermath import is_closed, is_opened, is_reopened, is_unpaused
from dev.soak.nodes import GPU_TAINT, QUARANTINE
from dev.soak.promise import Promise, counted
from dev.soak.run import Soak
from dev.soak.strandings import Fate, pauses_on


def about_closing(soak: Soak) -> Iterator[Promise]:
    fleet, reports, writes = soak.fleet, soak.health_reports, soak.log.controller_writes
    closings = [each for each in writes if each.adds_quarantine]
    ever_closed = {each.node for each in closings} | {n for n in fleet if QUARANTINE in fleet[n].marks}
    wrongly = {each.node for each in closings if each.health != "False"}
    wrongly |= {node for node in ever_closed if "False" not in reports.get(node, ())}
    yield counted("No healthy node is closed", (node in wrongly for node in fleet))

    writable = {node: each[-1] for node, each in reports.items() if each and not fleet[node].is_spared_writes}
    yield counted(
        "Each failed node is closed", (not is_closed(fleet[n]) for n in writable if writable[n] == "False")
    )
    yield counted(
        "Each recovered node is open again",
        (not is_reopened(fleet[n]) for n in writable if writable[n] == "True"),
    )
    yield counted("Each new node loses its start-up taint", (not is_opened(fleet[n]) for n in soak.joined))
    marks = soak.peoples_marks | {(each.node, GPU_TAINT) for each in writes}
    yield counted(
        "No one else's taint or cordon is lifted", (mark not in fleet[n].marks for n, mark in marks)
    )
    yield counted(
        "No policy or webhook refuses the controller",
        (status in (400, 403, 422) for status in soak.log.controller_statuses),
    )


def about_pauses(soak: Soak, nodes_failed_open: set[str]) -> Iterator[Promise]:
    """A write that failed open can strand a pause too, and `audit` is right to find that one."""
    fleet, cure = soak.fleet, soak.cure
    yield counted(
        "The controller lifts each provably abandoned pause, and keeps the opt-outs",
        (
            not is_unpaused(fleet[each.node]) or _opt_outs(fleet[each.node].labels) != _opt_outs(each.labels)
            for each in soak.strandings
            if each.is_provable
        ),
    )
    lifted = {each.node for each in soak.log.controller_writes if each.changes_labels}
    lifted |= {each.node for each in soak.strandings if each.pause not in pauses_on(fleet[each.node].labels)}
    finished = {each.node for each in soak.strandings if each.fate is Fate.FINISHED}
    at_stake = lifted | {each.node for each in soak.strandings} | {node for node, _ in cure.live}
    yield counted("The controller lifts no other pause", (node in lifted for node in at_stake - finished))

    left = [each for each in soak.strandings if each.node not in lifted]
    dead = {(each.node, each.pause) for each in left if each.fate is not Fate.SLOW}
    live = cure.live | {(each.node, each.pause) for each in left if each.fate is Fate.SLOW}
    named = cure.found | cure.doubted
    yield counted("audit names each other pause of a killed manager", (each not in named for each in dead))
    accused = {each for each in cure.found - dead if each in live or each[0] not in nodes_failed_open}
    yield Promise("audit calls no other pause abandoned", len(accused), len(live | cure.found))
    yield counted("unpause cures each that it does", (each in cure.remaining for each in cure.found))


def _opt_outs(labels: Snapshot) -> set[str]:
    return {key for key, value in labels.items() if value == "false"}
