"""A pod as a row of the API server's Table, which is what `kubectl get pods -o wide` prints."""

from collections.abc import Iterator
from typing import NamedTuple

from kubeio.objects import Json, dig, listed

_COLUMNS = ("Name", "Ready", "Status", "Node")
_RANDOM_END_OF_A_NAME = 5

RowLook = tuple[str, str, str, bool]


class PodRow(NamedTuple):
    name: str
    ready: str
    """Such as `1/2`."""
    status: str
    node: str
    """Empty until it is scheduled."""
    has_succeeded: bool

    @property
    def is_running_well(self) -> bool:
        """Every container is ready, every init container is done, and nobody has deleted it."""
        ready, _, total = self.ready.partition("/")
        return self.status == "Running" and ready == total

    @property
    def look(self) -> RowLook:
        """The same for the pods of one maker that are in one state."""
        return self.name[:-_RANDOM_END_OF_A_NAME], self.ready, self.status, self.has_succeeded


def rows_in(table: Json) -> list[PodRow] | None:
    """None unless it is a Table with the columns that we know, which Kubernetes does not promise."""
    names = [dig(each, "name") for each in listed(table, "columnDefinitions")]
    if not all(each in names for each in _COLUMNS):
        return None
    return list(_rows(table, *map(names.index, _COLUMNS)))


def _rows(table: Json, name: int, ready: int, status: int, node: int) -> Iterator[PodRow]:
    for row in listed(table, "rows"):
        cells = row["cells"]
        has_succeeded = "conditions" in row and any(
            each.get("reason") == "Succeeded" for each in row["conditions"]
        )
        place = "" if cells[node] == "<none>" else cells[node]
        yield PodRow(cells[name], cells[ready], cells[status], place, has_succeeded)
