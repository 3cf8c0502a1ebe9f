"""Runs the checks in order. Each result is yielded as it comes, since a silent hook takes seconds."""

from collections.abc import Collection, Iterator

from gpuwarden.doctor.calls import check_hook
from gpuwarden.doctor.installation import RegisteredHook, registered_hooks
from gpuwarden.doctor.operator import OPERATOR, check_operator
from gpuwarden.doctor.results import Result, Status
from gpuwarden.doctor.stale_write import STALE_WRITE, check_stale_write
from kubeio.client import Client
from webhook.hooks import MUTATE_NODES
from webhook.probe import Answer

_CHART_HOOKS = tuple(f"{name}.gpuwarden.dev" for name in ("guard", "operands", "preflight", "policy"))


def examine(client: Client, configuration: str | None, expected: Collection[str]) -> Iterator[Result]:
    hooks = {hook.name: hook for hook in registered_hooks(client, configuration)}
    if not hooks:
        which = f"named {configuration}" if configuration else "of gpuwarden's"
        yield Result("installation", Status.FAILED, f"{client.host} has no webhook configuration {which}")
        return

    server: Answer | None = None
    for name in dict.fromkeys([*_CHART_HOOKS, *hooks, *expected]):
        if name in hooks:
            result, answer = check_hook(client, hooks[name])
            server = server or answer
            yield result
        elif name in expected:
            yield Result(name, Status.FAILED, "it is not registered with the API server")
        else:
            yield Result(name, Status.SKIPPED, "turned off")
    guard = next((hook for hook in hooks.values() if hook.route == MUTATE_NODES), None)
    yield from _check_with_settings(client, server, guard)


def _check_with_settings(
    client: Client, server: Answer | None, guard: RegisteredHook | None
) -> Iterator[Result]:
    if server is None:
        # A failure even where every hook was skipped, or a run that proved nothing would pass.
        yield Result(OPERATOR, Status.FAILED, "not proven: no hook answered to say where it is expected")
        yield Result(STALE_WRITE, Status.SKIPPED, "no hook answered")
        return
    result, account = check_operator(client, server)
    yield result
    if guard is None:
        yield Result(STALE_WRITE, Status.SKIPPED, "the guard is turned off")
    elif account is None:
        yield Result(STALE_WRITE, Status.SKIPPED, "the guard does not know the operator")
    else:
        yield check_stale_write(client, guard, server.stale_write_action, server.operator_namespace, account)
