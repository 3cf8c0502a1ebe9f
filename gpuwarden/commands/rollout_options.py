"""The arguments and options of `gpuwarden rollout`."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any

import click

from gpuconfig.settings.config import Config
from gpuconfig.settings.pools import UNSTEADY_KEYS
from gpulabels.resources import MIG_PREFIX
from gpulabels.rollout import ROLLED_KEYS, why_not_rolled
from gpuwarden.commands.fleet_options import COULD_NOT_LOOK, namespace_option, selector_option, target_options
from gpuwarden.commands.options import config_option, own_namespace_option
from gpuwarden.fleet.fleet import NodeView
from gpuwarden.rollout.moves import RolloutTerms
from gpuwarden.sources.cluster import ClusterSource
from gpuwarden.sources.find_controller import Installed, installed_controllers
from gpuwarden.sources.find_installation import Installation
from gpuwarden.sources.pool_reader import PoolReader
from gpuwarden.sources.reader import FleetReader
from gpuwarden.sources.target import ClusterTarget
from kubeio.client import Client
from kubeio.commands import CommandError, echo
from kubeio.errors import ApiError
from kubeio.logs import shown

Command = Callable[..., None]

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
# No value has a slash.
_KEYS_IN_SELECTOR = re.compile(r"[\w.-]+/[\w.-]+")


@dataclass(frozen=True)
class ChosenNodes:
    target: ClusterTarget
    config: Config
    namespace: str | None
    own_namespace: str | None
    selector: str

    @cached_property
    def client(self) -> Client:
        return self.target.client()

    @cached_property
    def controllers(self) -> list[Installed]:
        try:
            return list(installed_controllers(Installation(ClusterSource(self.client), self.own_namespace)))
        except ApiError as error:
            if error.status != 403:
                raise
            echo(
                "Note: without the right to list Deployments, a controller of these nodes would go unseen.",
                err=True,
            )
            return []

    def enforced_pool(self, views: Sequence[NodeView]) -> str:
        """The name of a pool of these nodes' that a controller rolls out, or ""."""
        pools = (pool for each in self.controllers if each.rolls for pool in each.pools if pool.labels)
        return next(
            (pool.name for pool in pools if any(pool.selects(view.node.all_labels) for view in views)), ""
        )

    @property
    def why_no_taint(self) -> str:
        is_in_danger = any(each.closes and not each.knows_rollouts for each in self.controllers)
        return "the installed controller is of an earlier release, and would lift it" * is_in_danger

    def require_steady_selector(self, changing: Collection[str]) -> None:
        """A node that left the pool in mid-change would stay closed, and no longer count in the budget."""
        for key in _KEYS_IN_SELECTOR.findall(self.selector):
            is_unsteady = key in UNSTEADY_KEYS or key.startswith(MIG_PREFIX)
            if is_unsteady and (key in changing or key not in ROLLED_KEYS):
                raise CommandError(
                    f"--selector: {key} changes with a node's config, so the rollout would lose sight of "
                    "its nodes; select by a label that stays, such as node.kubernetes.io/instance-type",
                    COULD_NOT_LOOK,
                )

    def pool_reader(self) -> PoolReader:
        return PoolReader(self.client, self.config, self.namespace, self.target.flags, self.selector)

    def fleet_reader(self) -> FleetReader:
        source = ClusterSource(self.client, may_lag=True)
        return FleetReader(source, self.config, self.namespace, self.target.flags, self.own_namespace)


def nodes_options(command: Command) -> Command:
    """Passed to the command as one `chosen`."""

    @selector_option
    @target_options
    @namespace_option
    @own_namespace_option()
    @config_option
    @wraps(command)
    def with_nodes(**given: Any) -> None:
        names = ("target", "config", "namespace", "own_namespace", "selector")
        command(chosen=ChosenNodes(*(given.pop(name) for name in names)), **given)

    return with_nodes


def _seconds(_context: click.Context, option: click.Parameter, text: str) -> float:
    if not (match := re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?)([smhd]?)", text)) or not float(match[1]):
        raise CommandError(
            f"{option.opts[-1]}: {shown(text)} is no time, such as 90s, 30m or 2h", COULD_NOT_LOOK
        )
    return float(match[1]) * _UNITS[match[2]]


def _count_or_share(_context: click.Context, option: click.Parameter, text: str) -> int | str:
    if not re.fullmatch(r"[1-9][0-9]{0,5}|([1-9][0-9]?|100)%", text):
        problem = f"{shown(text)} is neither a count from 1 nor a share from 1% to 100%"
        raise CommandError(f"{option.opts[-1]}: {problem}", COULD_NOT_LOOK)
    return text if text.endswith("%") else int(text)


def _time_option(name: str, default: str, meaning: str) -> Callable[[Command], Command]:
    return click.option(
        name, default=default, metavar="TIME", callback=_seconds, show_default=True, help=meaning
    )


def proof_options(command: Command) -> Command:
    @_time_option("--deadline", "30m", "A change that is not proven after this has failed.")
    @_time_option("--settle", "10s", "How long a closure, a proof or a failure must stand.")
    @wraps(command)
    def checked(**given: Any) -> None:
        if given["deadline"] <= given["settle"]:
            raise CommandError("--deadline must be longer than --settle", COULD_NOT_LOOK)
        command(**given)

    return checked


def terms_options(command: Command) -> Command:
    """Passed to the command as one `terms`, which owns every record."""

    @click.option(
        "--max-unavailable",
        default="1",
        metavar="N|N%",
        callback=_count_or_share,
        show_default=True,
        help="How many of the nodes may be out of service, for any cause. "
        "A share is rounded down, to no less than one.",
    )
    @_time_option(
        "--wait", "1h", "A closed node that still has jobs after this is reopened, and tried later."
    )
    @proof_options
    @click.option("--cordon-busy", is_flag=True, help="Close a busy node even where only a cordon will do.")
    @wraps(command)
    def with_terms(**given: Any) -> None:
        names = ("max_unavailable", "wait", "deadline", "settle", "cordon_busy")
        terms = RolloutTerms(lambda _record: True, *(given.pop(name) for name in names))
        command(terms=terms, **given)

    return with_terms


def asking_options(command: Command) -> Command:
    dry_run = click.option("--dry-run", is_flag=True, help="Show the plan, and write nothing.")
    return dry_run(click.option("-y", "--yes", is_flag=True, help="Do not ask.")(command))


def target_of(_context: click.Context, _argument: click.Parameter, settings: Sequence[str]) -> dict[str, str]:
    target: dict[str, str] = {}
    for setting in settings:
        key, has_sign, value = setting.partition("=")
        if why := why_not_rolled(key if has_sign else key.removesuffix("-"), value):
            raise CommandError(why, COULD_NOT_LOOK)
        if target.setdefault(key, value) != value:
            raise CommandError(f"{key} is given two values", COULD_NOT_LOOK)
    return target
