"""What the injections may ask about the cluster. The defaults know nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kubeio.objects import Json
from webhook.inject.claims import Find, finder_among
from webhook.inject.pod import OwnerReference


@dataclass(frozen=True)
class Facts:
    """Each is a function, because few pods need it and it may cost a request."""

    failure_rules: Callable[[str, OwnerReference], Sequence[Json]] = lambda _namespace, _job: ()
    """Of a Job's `podFailurePolicy`. Empty too if it cannot be read."""
    agent_address: Callable[[], str] = str
    """The cluster IP of the agents' Service, or ""."""
    policy_spec: Callable[[], Json] = dict
    """The spec of the ClusterPolicy that the operator follows."""
    finder: Callable[[], Find] = lambda: finder_among(())
    """Called once for a pod, so that all of its reads can share one deadline."""


NO_FACTS = Facts()
