"""Which proxy leads to a cluster. The rules are Go's, and so kubectl's; Python's own differ."""

from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import SplitResult, urlsplit


def proxy_for(server: str, proxy_url: str, environ: Mapping[str, str]) -> SplitResult | None:
    """`proxy_url` is the kubeconfig's, which holds whatever the environment says."""
    source, target = "proxy-url", urlsplit(server)
    if not proxy_url:
        source = f"{target.scheme.upper()}_PROXY"
        proxy_url = _variable(environ, source)
        if not proxy_url or _is_exempt(target, _variable(environ, "NO_PROXY")):
            return None
    try:
        proxy = urlsplit(proxy_url if "://" in proxy_url else f"http://{proxy_url}")
        is_valid = bool(proxy.hostname) and proxy.port != 0
    except ValueError:  # Its message may quote a password.
        is_valid = False
    if not is_valid:
        raise ValueError(f"{source} is not a valid URL")
    if proxy.scheme not in ("http", "https"):
        kind = "SOCKS" if proxy.scheme.startswith("socks") else repr(proxy.scheme)
        raise ValueError(f"{source} names a {kind} proxy, and only http:// and https:// ones are supported")
    return proxy


def _variable(environ: Mapping[str, str], name: str) -> str:
    return environ.get(name) or environ.get(name.lower(), "")


def _is_exempt(target: SplitResult, no_proxy: str) -> bool:
    host, port = target.hostname or "", target.port or (443 if target.scheme == "https" else 80)
    entries = ["localhost", "127.0.0.0/8", "::1", *no_proxy.lower().split(",")]
    return any(_covers(entry.strip(), host, port) for entry in entries if entry.strip())


def _covers(entry: str, host: str, port: int) -> bool:
    if entry == "*":
        return True
    with suppress(ValueError):
        return ip_address(host) in ip_network(entry, strict=False)
    name = entry.removesuffix(f":{port}").strip("[]").removeprefix("*")
    # `example.com` covers itself and the names below it, and `.example.com` only those below it.
    return host == name or host.endswith(name if name.startswith(".") else f".{name}")
