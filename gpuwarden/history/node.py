"""Reads one node's history, and tells it as JSON or on a terminal."""

import re
from dataclasses import dataclass

from rich.console import Console

from gpuwarden.history.setters import Label, labels_of
from gpuwarden.history.timeline import TimelineEntry, timeline
from gpuwarden.journal.blame import Blame, Excuse, strikes_of
from gpuwarden.journal.episodes import Episode, EpisodeShelf
from gpuwarden.journal.shelves import EPISODE_MAPS
from gpuwarden.sources.journal import JournalReader, NoJournalError, episodes_in
from gpuwarden.views.episodes import episode_json, print_episodes
from gpuwarden.views.terminal import plain, say, table
from gpuwarden.views.times import in_json, in_words
from kubeio.client import Client
from kubeio.errors import ApiError
from kubeio.events import NODE_EVENTS
from kubeio.logs import shown
from kubeio.objects import Json

_FORMAT_VERSION = 1
_NODE_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")


class NoHistoryError(Exception):
    pass


@dataclass(frozen=True)
class History:
    node: str
    exists: bool
    events: list[TimelineEntry]
    why_no_events: str
    """Empty if the Events could be read."""
    labels: list[Label]
    episodes: list[tuple[Episode, Excuse | None]]
    why_no_episodes: str
    """Empty if all of them could be read."""


def read_history(
    client: Client, name: str, namespace: str | None = None, *, all_sources: bool = False
) -> History:
    """A node's Events and episodes outlive it, so one that has been deleted still has a history."""
    if not _NODE_NAME.fullmatch(name):
        raise NoHistoryError(f"{shown(name)} is no node's name")
    node = client.find(f"/api/v1/nodes/{name}")
    selector = {"fieldSelector": f"involvedObject.kind=Node,involvedObject.name={name}"}
    try:
        events, why_not = timeline(client.items(NODE_EVENTS, selector), node, all_sources=all_sources), ""
    except ApiError as error:
        if error.status != 403:
            raise
        events, why_not = [], str(error)
    episodes, why_no_episodes = _episodes_of(client, name, namespace)
    if node is None and not events and not episodes:
        raise NoHistoryError(f'there is no node "{name}"')
    return History(name, node is not None, events, why_not, labels_of(node or {}), episodes, why_no_episodes)


def _episodes_of(
    client: Client, name: str, namespace: str | None
) -> tuple[list[tuple[Episode, Excuse | None]], str]:
    try:
        shelves = JournalReader(client, namespace).read(EPISODE_MAPS, EpisodeShelf)
    except NoJournalError as error:
        return [], str(error)
    blame = Blame(strikes_of(episodes := episodes_in(shelves)))
    return [(each, blame.excuse_of(each)) for each in episodes if each.node == name], "; ".join(
        shelves.problems
    )


def as_json(history: History) -> Json:
    return {
        "version": _FORMAT_VERSION,
        "node": history.node,
        "exists": history.exists,
        "events": [
            {
                "time": in_json(entry.time),
                "source": entry.source,
                "type": entry.type,
                "reason": entry.reason,
                "message": entry.message,
                "count": entry.times,
                "ofEarlierNode": entry.of_earlier_node,
            }
            for entry in history.events
        ],
        "eventsUnreadable": history.why_no_events or None,
        "episodes": [episode_json(*each) for each in history.episodes],
        "episodesUnreadable": history.why_no_episodes or None,
        "labels": [
            {
                "key": label.key,
                "value": label.value,
                "setting": label.is_setting,
                "setBy": [
                    {"manager": manager, "noLaterThan": time and in_json(time)}
                    for manager, time in label.setters
                ],
            }
            for label in history.labels
        ],
    }


def print_history(console: Console, history: History) -> None:
    say(console, f"Events of {history.node}", "bold")
    if history.why_no_events:
        say(console, f"They cannot be read: {history.why_no_events}", "yellow")
    elif history.events:
        _print_events(console, history.events)
    else:
        console.print(plain("There are none. Events expire, on most clusters after an hour."))
    say(console)
    say(console, "GPU failures", "bold")
    print_episodes(console, history.episodes, of_one_card=False)
    if history.why_no_episodes:
        lead = "There may be more" if history.episodes else "They are not known"
        console.print(plain(f"{lead}: {history.why_no_episodes}", style="dim"))
    elif not history.episodes:
        say(console, "None is on record.")
    say(console)
    if not history.exists:
        say(console, "The node no longer exists.")
    elif not history.labels:
        say(console, "The node has no nvidia.com/ label.")
    else:
        _print_labels(console, history.labels)


def _print_events(console: Console, entries: list[TimelineEntry]) -> None:
    """Not a table, whose last column would be too narrow for a message."""
    for entry in entries:
        notes = [f"(the last of {entry.times})"] if entry.times > 1 else []
        notes += ["(an earlier node of this name)"] if entry.of_earlier_node else []
        heading = "  ".join([f"{in_words(entry.time)} UTC", entry.source, entry.reason, *notes])
        say(console, heading, "yellow" if entry.type == "Warning" else "cyan")
        say(console, f"  {entry.message}")
    console.print(plain("Older Events may have expired, on most clusters after an hour.", style="dim"))


def _print_labels(console: Console, labels: list[Label]) -> None:
    say(console, "Who last wrote each label", "bold")
    rows = table("Label", "Value", "Field manager", "No later than (UTC)")
    for label in labels:
        managers = [setter.manager for setter in label.setters] or ["not recorded"]
        times = [in_words(time) if time else "not recorded" for _, time in label.setters]
        rows.add_row(plain(label.key), plain(label.value or '""'), plain(*managers), plain(*times))
    console.print(rows)
    note = (
        "A field manager is the name that a program gives itself, not a user. Its time is that of its last "
        "change to any part of the node, so the label may be older. A write that gpuwarden repaired counts "
        "too, so the program may have asked for another value."
    )
    console.print(plain(note, style="dim"))
