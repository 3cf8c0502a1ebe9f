"""The report on a terminal."""

from rich.console import Console

from gpuconfig.outcomes import Outcome
from gpuwarden.history.report import Report, is_held_back, total
from gpuwarden.history.times import in_words
from gpuwarden.views.terminal import plain, say, section, table
from webhook.recording.counts import Row

_STYLES: dict[str, str] = {Outcome.DENIED: "red", Outcome.REPAIRED: "green", Outcome.INJECTED: "cyan"}


def print_report(console: Console, report: Report) -> None:
    say(console, f"What the rules did from {report.first_day} to {report.last_day}, in UTC", "bold")
    if report.started.date() >= report.first_day:
        say(console, f"Counting began only at {in_words(report.started)}.")
    say(console)
    if not report.rows:
        console.print(
            plain("No rule has fired. To see that the webhook is being called, run gpuwarden doctor.")
        )
        return

    rows = table("Rule", "Writer", "Outcome", "Writes")
    rows.columns[-1].justify = "right"
    for row in report.rows:
        style = "yellow" if is_held_back(row) else _STYLES.get(row.outcome, "")
        rows.add_row(plain(row.rule), plain(row.writer), plain(_outcome(row), style=style), f"{total(row):,}")
    console.print(rows)
    if any(map(is_held_back, report.rows)):
        note = 'A rule that "would have" acted was not enforced: the write went ahead, with a warning.'
        console.print(plain(note, style="dim"))

    for row in report.rows:
        examples = (
            f"{in_words(each.time)}  {each.kind.lower()} {each.name}, by {each.user}: {each.message}"
            for each in row.examples
        )
        section(console, f"Latest of {row.rule}, {row.writer}, {_outcome(row)}", examples)


def _outcome(row: Row) -> str:
    return f"would have {row.if_enforced}" if is_held_back(row) else row.outcome
