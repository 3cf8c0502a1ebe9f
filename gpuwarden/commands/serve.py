"""`gpuwarden serve`"""

import click

from gpuconfig.outcomes import Action
from gpuconfig.rules import Injection
from gpuconfig.settings.config import Config
from gpuwarden.commands.certificate_options import certificate_options
from gpuwarden.commands.options import config_option
from kubeio.logs import configure_logging
from webhook.app import create_app
from webhook.hooks import build_hooks
from webhook.inject.facts import Facts
from webhook.probe import answering_probes
from webhook.recording.recorder import Recorder
from webhook.server import Certificates, run_server
from webhook.watches.agent_service import AgentService
from webhook.watches.catalog import CatalogCache
from webhook.watches.claims import ClaimReader
from webhook.watches.config_users import ConfigUsers
from webhook.watches.jobs import Jobs
from webhook.watches.limit_ranges import LimitRanges
from webhook.watches.node_pods import NodePods
from webhook.watches.proofs import Proofs


@click.command()
@click.option("--host", default="0.0.0.0", show_default=True, help="The address to listen on.")
@click.option(
    "--port", default=10250, show_default=True, type=click.IntRange(1, 65535), help="The port for HTTPS."
)
@certificate_options
@config_option
def serve(host: str, port: int, certificates: Certificates, config: Config, namespace: str | None) -> None:
    """Run the admission webhook."""
    configure_logging()
    catalog = CatalogCache(config.operator_namespace, config.reread_seconds)
    limit_ranges, claims = LimitRanges(), ClaimReader(config.reread_seconds)
    jobs, agents = Jobs(config.reread_seconds), AgentService(config.injection.agent_url)
    node_pods, config_users = NodePods(config.reread_seconds), ConfigUsers(config.reread_seconds)
    proofs = Proofs(config.reread_seconds, config.operator_namespace)
    recorder = Recorder(config.recording, namespace, proofs)
    after_fork = [proofs.start, recorder.start, catalog.start, node_pods.start, config_users.start]
    # The chart grants the right to each of these only while it is needed.
    if config.action_of(Injection.PREFLIGHT) is not Action.OFF:
        after_fork += [limit_ranges.start, claims.start, jobs.start, agents.start]
    hooks = build_hooks(
        config,
        limit_ranges=limit_ranges,
        catalog=catalog,
        facts=Facts(jobs.failure_rules, agents.address, finder=claims.finder),
        gpu_pods_on=node_pods.gpu_pods_on,
        nodes_with=config_users.nodes_with,
        is_real=proofs.is_real,
    )
    app = create_app(answering_probes(hooks, config), certificates.is_ready, recorder.note)
    run_server(app, host, port, certificates, after_fork, recorder.finish)
