"""The connections to a kubeconfig's cluster: whom they trust, what they present, and through which proxy."""

import os
import ssl
import tempfile
from base64 import b64decode, b64encode
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import urllib3

from kubeio.kubeconfig_files import ClusterEntry
from kubeio.proxies import proxy_for

_KEPT_CONNECTIONS = 8


def pem(name: str, data: str, path: str) -> bytes:
    """What a kubeconfig gives under `name`-data, or in the file under `name`."""
    if not data:
        return Path(path).read_bytes() if path else b""
    try:
        return b64decode("".join(data.split()), validate=True)
    except ValueError:
        raise ValueError(f"its {name}-data is not base64") from None


def authority(cluster: ClusterEntry) -> bytes:
    return pem("certificate-authority", cluster.certificate_authority_data, cluster.certificate_authority)


def tls_context(cluster: ClusterEntry, client_pair: bytes = b"") -> ssl.SSLContext:
    """`client_pair` is a certificate and its key, in PEM."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # Go trusts a given CA that is not a root too.
    trusted = authority(cluster)
    if cluster.insecure_skip_tls_verify:
        if trusted:
            raise ValueError("its cluster has both a certificate-authority and insecure-skip-tls-verify")
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
    elif trusted:
        try:
            context.load_verify_locations(cadata=trusted.decode("ascii", "ignore"))
        except ssl.SSLError:
            raise ValueError("its certificate-authority holds no PEM certificate") from None
    else:
        context.load_default_certs()
    if client_pair:
        with tempfile.NamedTemporaryFile() as file:  # `ssl` loads keys from files only.
            file.write(client_pair)
            file.flush()
            try:
                context.load_cert_chain(file.name, password="")
            except ssl.SSLError:
                raise ValueError("its client certificate and key are not a pair in unencrypted PEM") from None
    return context


def new_pool(
    cluster: ClusterEntry, client_pair: bytes, socket_options: Sequence[tuple[int, int, int]]
) -> urllib3.PoolManager:
    options: dict[str, Any] = {"socket_options": socket_options, "maxsize": _KEPT_CONNECTIONS}
    if cluster.server.startswith("https://"):
        context = tls_context(cluster, client_pair)
        options |= {"ssl_context": context, "cert_reqs": context.verify_mode}
        if cluster.tls_server_name:
            options["server_hostname"] = cluster.tls_server_name
    if not (proxy := proxy_for(cluster.server, cluster.proxy_url, os.environ)):
        return urllib3.PoolManager(**options)
    if proxy.username is not None:
        login = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
        options["proxy_headers"] = {"Proxy-Authorization": basic_auth(login)}
    if proxy.scheme == "https":
        options["proxy_ssl_context"] = tls_context(cluster)
    # Without the password, which urllib3 would not send, and might print.
    return urllib3.ProxyManager(f"{proxy.scheme}://{proxy.netloc.rpartition('@')[2]}", **options)


def basic_auth(login: str) -> str:
    return f"Basic {b64encode(login.encode()).decode()}"
