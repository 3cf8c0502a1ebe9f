"""The page of known messages, from their table."""

from dev.pages.markdown import code, page, table
from gpuwarden.evidence.known_messages import Entry, entries

_OPENING = """\
A finding quotes what other programs said: a container's status, an Event, or a line of a log. If that text
has one of the messages below, the finding also gives its cause and its cure. Any other message is still
shown.

- A message matches a part of one line. `*` stands for any text. Capitals, backslashes and spacing do not
  count.
- If several of the {count} causes match, the most specific is given: a rejected signature comes before a
  module that does not load.
- What a healthy container prints too, such as "waiting for the driver", is left out.
- An id links to a report of the cause, or to the code or page that has its message. The other messages of
  an entry are other versions' and other programs' words for the same cause, and may not be found there.
- A setting such as `driver.version` is a value of the GPU Operator's chart, unless the cure names another.

To add a cause, give it an entry in `gpuwarden/evidence/known_messages.toml` and a sample in
`tests/unit/known_message_samples.toml`, and run `make generate`.
"""


def known_messages_page() -> str:
    blocks = [_OPENING.format(count=len(entries()))]
    for component in sorted({entry.known.component for entry in entries()}, key=str.lower):
        rows = [_row(entry) for entry in entries() if entry.known.component == component]
        blocks += [
            f"## {component[0].upper()}{component[1:]}",
            table(("Id", "Messages", "Cause", "Cure"), rows),
        ]
    return page("Known messages", "`gpuwarden/evidence/known_messages.toml`", *blocks)


def _row(entry: Entry) -> list[str]:
    known = entry.known
    messages = [code(message.strip()) for message in entry.messages]
    messages += [f"but not with `{message}`" for message in entry.unless]
    link = "https://github.com/" + known.source.replace("#", "/issues/").replace(":", "/blob/HEAD/")
    return [f"[`{known.id}`]({link})", "<br>".join(messages), known.cause, known.cure]
