"""The annotation that lists what was injected into a pod."""

from collections.abc import Iterable

import msgspec

from kubeio.stored import NewerFormatError, UnreadableError, read_stored
from webhook.findings import PatchOperation, pointer
from webhook.inject.patches import put
from webhook.inject.pod import Pod

INJECTED_ANNOTATION = "gpuwarden.dev/injected"

_VERSION = 1
_MOST_ANNOTATION_BYTES = 256 * 2**10


class InjectionRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    version: int
    injections: tuple[str, ...] = ()
    image: str = ""
    """As we named it. A later webhook may have pointed the container at a mirror."""


def read_record(pod: Pod) -> InjectionRecord | None:
    """Of a newer format only the version is read."""
    try:
        return read_stored(pod.annotations.get(INJECTED_ANNOTATION, ""), InjectionRecord, _VERSION)
    except NewerFormatError as error:
        return InjectionRecord(error.version)
    except UnreadableError:
        return None


def write_record(pod: Pod, injections: Iterable[str], image: str) -> list[PatchOperation]:
    earlier = read_record(pod) or InjectionRecord(_VERSION)
    if earlier.version > _VERSION:
        return []
    record = InjectionRecord(
        _VERSION, tuple(sorted({*earlier.injections, *injections})), image or earlier.image
    )
    text = msgspec.json.encode(record).decode()
    annotations = pod.annotations | {INJECTED_ANNOTATION: text}
    if sum(len(f"{key}{value}".encode()) for key, value in annotations.items()) > _MOST_ANNOTATION_BYTES:
        return []
    if not pod.annotations:
        return [put(pointer("metadata", "annotations"), annotations)]
    return [put(pointer("metadata", "annotations", INJECTED_ANNOTATION), text)]
