"""The token of a kubeconfig's `auth-provider`, the forerunner of exec plugins.

The `kubernetes` package renews it. Nothing else needs that package, so only such a user pays for its import.
"""

import ssl

from kubernetes.client import Configuration
from kubernetes.config.kube_config import KubeConfigLoader

from kubeio.kubeconfig_files import AuthProvider


def provider_token(provider: AuthProvider) -> str:
    if provider.name not in ("oidc", "gcp"):
        raise ValueError(f"the auth-provider {provider.name!r} is not supported; use an exec plugin")
    system = ssl.get_default_verify_paths()
    # Given no CA, the package would send the refresh token to an issuer that it has not verified.
    config = {"idp-certificate-authority": system.cafile or system.openssl_cafile, **provider.config}
    kubeconfig = {
        "clusters": [{"name": "only", "cluster": {}}],
        "users": [{"name": "only", "user": {"auth-provider": {"name": provider.name, "config": config}}}],
        "contexts": [{"name": "only", "context": {"cluster": "only", "user": "only"}}],
    }
    settings = Configuration()
    try:
        KubeConfigLoader(kubeconfig, "only").load_and_set(settings)
        return str(settings.api_key["BearerToken"]).removeprefix("Bearer ")
    except Exception as error:  # The package lets anything through, and its messages can quote a secret.
        raise ValueError(
            f"its auth-provider {provider.name} gave no token ({type(error).__name__}); "
            "run any kubectl command to renew it"
        ) from None
