"""Lists of records from a source, with a note of each list that could not be had."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from gpuconfig.settings.config import Config
from gpuwarden.fleet.fleet import NotChecked
from gpuwarden.objects.kinds import Resource, Source
from gpuwarden.objects.records import record_of
from kubeio.errors import ApiError
from kubeio.objects import Json


class Lists:
    def __init__(self, source: Source, config: Config) -> None:
        self.source, self.config = source, config
        self.progress: Callable[[str, int], None] = lambda _plural, _count: None
        self.unread = dict.fromkeys(NotChecked(*each) for each in source.gaps())
        self._whole: dict[tuple[Resource, str | None], list[Any] | None] = {}

    def give_up(self, what: str, why: object) -> None:
        self.unread[NotChecked(what, str(why))] = None

    @contextmanager
    def if_allowed(self, what: str) -> Iterator[None]:
        """A request that fails in the block ends only the block."""
        try:
            yield
        except ApiError as error:
            if error.status == 401:
                raise
            self.give_up(what, error)

    def items(self, resource: Resource, namespace: str | None = None, **selectors: str) -> Iterator[Json]:
        for count, item in enumerate(self.source.items(resource, namespace, **selectors), 1):
            self.progress(resource.plural, count)
            yield item

    def take(self, resource: Resource, namespace: str, records: list[Any]) -> None:
        """A whole list that was had in another way."""
        self._whole[resource, namespace] = records

    def records(
        self, resource: Resource, what: str, namespace: str | None = None, *fields: str
    ) -> list[Any] | None:
        """None if they are not known. Each of `fields` selects one part. A whole list is read only once."""
        if not fields and (resource, namespace) in self._whole:
            return self._whole[resource, namespace]
        found = None
        with self.if_allowed(what):
            if self.source.holds_all(resource):
                items = (
                    item for each in fields or [""] for item in self.items(resource, namespace, fields=each)
                )
                found = [record for item in items if (record := record_of(resource, item, self.config))]
        if not fields:
            self._whole[resource, namespace] = found
        return found
