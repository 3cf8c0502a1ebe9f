"""An episode and the pods that it hit, as JSON and in words."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

from rich.console import Console

from gpulabels.repair import RepairResult
from gpuwarden.fleet.clock import in_utc
from gpuwarden.journal.blame import Excuse
from gpuwarden.journal.episodes import Episode, Hit, Stake
from gpuwarden.views.terminal import say
from gpuwarden.views.times import stamp
from kubeio.logs import named
from kubeio.objects import Json

EXCUSES = {
    Excuse.TRIAL: "a trial held it back, so the node did not fail",
    Excuse.WIDESPREAD: "several nodes had this fault at once",
    Excuse.NO_CARD: "the fault is the whole node's, or its card is not known",
    Excuse.OUTSIDE: "this fault points outside the card, as to its power or the fabric",
    Excuse.SLOT: "another card had the same fault in this slot, so suspect the host",
}
_RESULTS = {
    RepairResult.PENDING: "no result yet",
    RepairResult.WITHDRAWN: "the request was withdrawn",
    RepairResult.NO_BOOT: "the node did not reboot in time",
    RepairResult.FAILED_AGAIN: "it failed again after the reboot",
    RepairResult.UNPROVEN: "the node was not proven to work",
    RepairResult.MENDED: "the reboot mended it",
    RepairResult.REPLACED: "the node was replaced",
}
_STAKES = {Stake.HOLDS: "Hit", Stake.MAY_HOLD: "Perhaps hit", Stake.WAITS: "Kept waiting"}


def lasting(span: timedelta) -> str:
    minutes = int(span.total_seconds()) // 60
    if minutes < 1:
        return f"{max(0, int(span.total_seconds()))} s"
    days, hours = divmod(minutes // 60, 24)
    return " ".join(
        f"{count} {unit}" for count, unit in ((days, "d"), (hours, "h"), (minutes % 60, "min")) if count
    )


def hit_json(hit: Hit) -> Json:
    owner = hit.owner and {"kind": hit.owner.kind, "name": hit.owner.name}
    return {"namespace": hit.namespace, "pod": hit.pod, "stake": hit.stake, "owner": owner}


def episode_json(episode: Episode, excuse: Excuse | None) -> Json:
    texts = {
        "uuid": episode.uuid,
        "serial": episode.serial,
        "address": episode.address,
        "providerId": episode.provider_id,
        "driver": episode.driver,
        "vbios": episode.vbios,
        "boot": episode.boot,
    }
    return {
        "node": episode.node,
        "gpu": episode.gpu,
        **{key: text or None for key, text in texts.items()},
        "failedAt": stamp(episode.failed_at),
        "closedAt": stamp(episode.closed_at),
        "recoveredAt": stamp(episode.recovered_at),
        "reopenedAt": stamp(episode.reopened_at),
        "nodeGoneAt": stamp(episode.node_gone_at),
        "repairs": [{"askedAt": stamp(each.at), "result": each.result} for each in episode.repairs],
        "faults": [
            {
                "reason": each.reason,
                "xid": each.xid,
                "remedy": each.remedy or None,
                "text": each.text or None,
                "line": each.line or None,
            }
            for each in episode.symptoms
        ],
        "countsAgainstCard": excuse is None,
        "excuse": excuse,
        "pods": list(map(hit_json, episode.hits)) if episode.has_read_pods else None,
        "morePods": episode.more_hits,
    }


def whose(hit: Hit) -> str:
    return (
        f"{hit.owner.kind} {hit.namespace}/{hit.owner.name}"
        if hit.owner
        else f"Pod {hit.namespace}/{hit.pod}"
    )


def course_of(episode: Episode) -> str:
    """What followed the failure."""
    steps = {
        "node closed": episode.closed_at,
        "no longer warned of" if episode.is_held_back else "healthy again": episode.recovered_at,
        "reopened": episode.reopened_at,
        "Node deleted": episode.node_gone_at,
    }
    ordered = sorted(((what, at) for what, at in steps.items() if at), key=lambda each: each[1])
    told = [f"{what} after {lasting(at - episode.failed_at)}" for what, at in ordered]
    if not episode.is_over:
        told.append("not yet recovered" if episode.is_failing else "not yet reopened")
    text = ", ".join(told)
    return f"{text[0].upper()}{text[1:]}."


def evidence_of(episode: Episode) -> Iterator[str]:
    for each in episode.symptoms:
        if each.line:
            yield f"Kernel log: {each.line}"
        elif each.text:
            yield f"{each.kind}: {each.text}"


def repairs_of(episode: Episode) -> Iterator[str]:
    for each in episode.repairs:
        yield f"Repair asked for after {lasting(each.at - episode.failed_at)}: {_RESULTS[each.result]}."


def _hits(episode: Episode) -> Iterator[str]:
    groups: dict[tuple[Stake, str], list[Hit]] = {}
    for each in episode.hits:
        groups.setdefault((each.stake, whose(each)), []).append(each)
    for (stake, owner), hits in groups.items():
        pods = f" ({'pod' if len(hits) == 1 else 'pods'} {named([each.pod for each in hits], 3)})"
        yield f"{_STAKES[stake]}: {owner}{pods if hits[0].owner else ''}"
    if episode.more_hits:
        yield f"And {episode.more_hits} more pods."
    if not episode.hits and not episode.is_held_back:
        yield "No pod was found on it." if episode.has_read_pods else "Its pods were not read."


def print_episodes(
    console: Console, episodes: Sequence[tuple[Episode, Excuse | None]], *, of_one_card: bool
) -> None:
    for episode, excuse in episodes:
        card = " ".join(filter(None, [episode.uuid, episode.serial and f"serial {episode.serial}"]))
        where = f"{episode.node}, {episode.place}" if of_one_card else episode.place
        heading = [in_utc(episode.failed_at), ", ".join(episode.kinds), where, "" if of_one_card else card]
        say(console, "  ".join(filter(None, heading)), "yellow")
        excused = (
            [f"Not counted against {'the' if episode.uuid else 'a'} card: {EXCUSES[excuse]}."]
            if excuse
            else []
        )
        for text in (
            *evidence_of(episode),
            course_of(episode),
            *repairs_of(episode),
            *_hits(episode),
            *excused,
        ):
            say(console, f"  {text}")
