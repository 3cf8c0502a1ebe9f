"""Which MIG profiles a GPU model has, as far as GPU Feature Discovery's labels tell."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from gpulabels.keys import GPU_MEMORY, GPU_PRODUCT, MAX_VALUE_LENGTH, Labels, number_in

INVALID = "MIG-INVALID"

_PROFILE = re.compile(r"(?:\dc\.)?(\d)g\.(\d{1,4})gb")
# By the number of slices that a GPU has: the eighths of its memory that a profile of so many slices can take.
_EIGHTHS: dict[int, dict[int, tuple[int, ...]]] = {
    7: {1: (1, 2), 2: (2,), 3: (4,), 4: (4,), 7: (8,)},
    4: {1: (2,), 2: (4,), 4: (8,)},
}
# A part of the product's name, its slices, and its GB where the name does not give them.
_MODELS = (
    (r"A30", 4, 24),
    (r"RTX-PRO-6000", 4, 96),
    (r"H[18]00-NVL", 7, 94),
    (r"H[18]00-PCIe", 7, 80),
    (r"H200", 7, 141),
    (r"B200", 7, 180),
    # These have variants of other sizes, so only whole names count.
    (r"H20$", 7, 96),
    (r"H20-3e$", 7, 141),
    (r"GH200-(?:96GB(?:-HBM3)?|120GB|480GB)$", 7, 96),
    (r"GH200-144GB?(?:-HBM3e)?$", 7, 144),
    (r"GB200$", 7, 186),
    (r"B300(?:-SXM6(?:-[AP]C)?)?$", 7, 269),
    # One name stands for 278 GB in a rack and for 251 GB in a workstation. `has` accepts both from here.
    (r"GB300(?:-WS)?$", 7, 265),
    (r"[AH][18]00", 7, 0),
)


@dataclass(frozen=True)
class Model:
    slices: int
    gigabytes: float

    @classmethod
    def of(cls, labels: Labels) -> Self | None:
        """None for a model that is not known here."""
        return cls._named(labels.get(GPU_PRODUCT, "")[:MAX_VALUE_LENGTH], number_in(labels, GPU_MEMORY))

    @classmethod
    @lru_cache(maxsize=64)
    def _named(cls, label: str, mebibytes: int) -> Self | None:
        product, is_split, _ = label.removesuffix("-SHARED").partition("-MIG-")
        for pattern, slices, usual in _MODELS:
            if re.search(rf"\b{pattern}\b", product):
                # Once the GPUs are split, the label gives an instance's memory.
                reported = 0 if is_split else mebibytes / 1024
                # A GH200's name can give the memory of its CPU.
                named = re.search(r"(?<!GH200-)\b(\d{2,3})GB\b", product)
                size = reported or (int(named[1]) if named else usual)
                return cls(slices, size) if size else None
        return None

    def has(self, profile: str) -> bool:
        """Generous: NVIDIA rounds the sizes in its names, and a name that is not understood may be right."""
        if not (match := _PROFILE.match(profile)):
            return True
        sizes = (self.gigabytes * eighths / 8 for eighths in _EIGHTHS[self.slices].get(int(match[1]), ()))
        return any(abs(int(match[2]) - size) <= 0.09 * size for size in sizes)

    def room_for(self, profile: str) -> int:
        """How many instances of a plain profile fit on one GPU, or 0 if that is not known."""
        match = re.fullmatch(r"([1-7])g\.([1-9]\d{0,3})gb", profile)
        if not match or not self.has(profile):
            return 0
        return min(self.slices // int(match[1]), round(self.gigabytes / int(match[2])))


def as_published(profile: str) -> str:
    """As it stands in labels and resource names, which cannot hold a `+`."""
    return profile.replace("+", ".")


def published_profiles(labels: Labels) -> set[str]:
    """The profiles of the instances that exist now."""
    _, _, single = labels.get(GPU_PRODUCT, "").removesuffix("-SHARED").partition("-MIG-")
    mixed = (re.fullmatch(r"nvidia\.com/mig-(.+)\.count", key) for key in labels if "/mig-" in key)
    return {match[1] for match in mixed if match} | ({single} - {"", "INVALID"})
