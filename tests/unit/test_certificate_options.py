import pytest
from click.testing import CliRunner

from gpuwarden.cli import main

OWN_CA = ["--ca-secret=ca", "--namespace=system", "--service=webhook", "--webhook-configuration=hooks"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "give --tls-cert and --tls-key, or all of --ca-secret"),
        ([f"--tls-cert={__file__}"], "--tls-cert also needs --tls-key"),
        ([f"--tls-cert={__file__}", f"--tls-key={__file__}"], "holds no PEM certificate"),
        ([f"--tls-key={__file__}", "--ca-secret=ca"], "--tls-key cannot be combined with --ca-secret"),
        (["--namespace=system"], "give --tls-cert and --tls-key, or all of --ca-secret"),
        (["--namespace=system", f"--tls-cert={__file__}", f"--tls-key={__file__}"], "no PEM certificate"),
        ([OWN_CA[0], *OWN_CA[2:]], "--ca-secret also needs --namespace"),
        (OWN_CA[:2], "--ca-secret also needs --service, --webhook-configuration"),
        ([*OWN_CA, "--ca-lifetime=1y"], "'1y' is not a duration such as"),
        ([*OWN_CA, "--service=a/b"], "'a/b' is not the name of a Kubernetes object"),
        (OWN_CA, "no kubeconfig at"),
    ],
)
def test_serve_names_what_is_wrong_with_its_certificate_flags(flags, cause):
    result = CliRunner().invoke(main, ["serve", "--host=127.0.0.1", *flags])
    assert result.exit_code == 2
    assert cause in result.stderr
