"""Acting as another user, as kubectl's `--as` does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self
from urllib.parse import quote


@dataclass(frozen=True)
class Impersonation:
    user: str = ""
    groups: Sequence[str] = ()
    uid: str = ""
    extra: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def overridden_by(self, flags: "Impersonation") -> Self:
        """Each flag replaces its own field of the kubeconfig, and leaves the others."""
        return replace(self, user=flags.user or self.user, groups=flags.groups or self.groups)

    def headers(self) -> list[tuple[str, str]]:
        """Pairs, because a header may come several times. Raises `ValueError`."""
        headers = [("Impersonate-Uid", self.uid)] if self.uid else []
        headers += [("Impersonate-Group", group) for group in self.groups]
        for key, values in self.extra.items():
            headers += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
        if self.user:
            headers.append(("Impersonate-User", self.user))
        elif headers:
            raise ValueError("there are groups, a uid or extras to impersonate, but no `as` and no --as")
        if not all(value.isprintable() for _, value in headers):
            raise ValueError("a name to impersonate has a line break, or another control character")
        # The server reads UTF-8, and http.client writes Latin-1.
        return [(name, value.encode().decode("latin-1")) for name, value in headers]


NOBODY = Impersonation()
