"""Keeps the module paths of release 0.1.0 importable. Nothing of ours uses them."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

# An old path, and the modules that hold its names now. `*` stands for the rest of a package's modules.
MOVED = {
    "webhook.cli": ("gpuwarden.cli",),
    "webhook.commands": ("gpuwarden.commands",),
    "webhook.commands.*": ("gpuwarden.commands.*",),
    "webhook.doctor": ("gpuwarden.doctor",),
    "webhook.doctor.*": ("gpuwarden.doctor.*",),
    "webhook.documents": ("kubeio.documents",),
    "webhook.fleet": ("gpuwarden.fleet",),
    "webhook.fleet.*": ("gpuwarden.fleet.*",),
    "webhook.fleet.nodes": ("gpuwarden.fleet.nodes", "gpuwarden.fleet.pods"),
    "webhook.fleet.saved": ("gpuwarden.fleet.saved", "kubeio.objects"),
    "webhook.fleet.source": ("gpuwarden.fleet.source", "gpuwarden.fleet.resources"),
    "webhook.guard.rules": ("webhook.guard.repairs",),
    "webhook.inject.drift": ("gpuwarden.fleet.drift",),
    "webhook.inject.limit_ranges": ("webhook.watches.limit_ranges",),
    "webhook.inject.manifest": ("gpuwarden.manifests",),
    "webhook.inject.settings": ("webhook.injection_settings",),
    "webhook.policy.cache": ("webhook.watches.catalog",),
    "webhook.policy.programs": ("webhook.programs",),
    "webhook.policy.rules": ("webhook.policy.flaws", "webhook.rules"),
}


def _homes(path: str) -> list[str]:
    package, _, name = path.rpartition(".")
    return [home.replace("*", name) for home in MOVED.get(path) or MOVED.get(f"{package}.*", ())]


class _OldPaths(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, *_: object, **__: object) -> ModuleSpec | None:
        if (homes := _homes(fullname)) and all(map(find_spec, homes)):
            return ModuleSpec(fullname, self, is_package=f"{fullname}.*" in MOVED)
        return None

    def exec_module(self, module: ModuleType) -> None:
        for home in _homes(module.__name__):
            names = vars(import_module(home))
            vars(module).update({name: each for name, each in names.items() if not name.startswith("_")})


def install() -> None:
    sys.meta_path.append(_OldPaths())
