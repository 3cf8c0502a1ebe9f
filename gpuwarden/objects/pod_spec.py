"""What the injections read of a pod, kept once for all the pods that came from one template."""

import hashlib
import re
import zlib
from dataclasses import dataclass
from weakref import WeakValueDictionary

import msgspec

from kubeio.objects import Json, mapping

# These differ from pod to pod, and no injection depends on them.
_OF_ONE_POD = ("nodeName", "affinity", "hostname", "subdomain", "tolerations")
_TOKEN_VOLUME = re.compile(rb"kube-api-access-\w{5}")
_READ_KEYS = re.compile(r"gpuwarden|config\.mirror|app\.kubernetes\.io/name|pod-template-generation")


@dataclass(frozen=True, eq=False)
class Shape:
    _packed: bytes

    @property
    def json(self) -> bytes:
        """An object with `metadata` and `spec`."""
        return zlib.decompress(self._packed)


_SHARED: WeakValueDictionary[bytes, Shape] = WeakValueDictionary()


def shape_of(pod: Json) -> Shape | None:
    """None for what JSON cannot hold, which a file may."""
    metadata = {
        part: {
            key: value for key, value in mapping(pod, "metadata", part).items() if _READ_KEYS.search(str(key))
        }
        for part in ("labels", "annotations")
    }
    spec = {key: value for key, value in mapping(pod, "spec").items() if key not in _OF_ONE_POD}
    try:
        text = _TOKEN_VOLUME.sub(
            b"kube-api-access", msgspec.json.encode({"metadata": metadata, "spec": spec})
        )
    except (TypeError, UnicodeEncodeError, RecursionError):
        return None
    digest = hashlib.sha256(text).digest()
    if (shape := _SHARED.get(digest)) is None:
        shape = _SHARED[digest] = Shape(zlib.compress(text, 1))
    return shape
