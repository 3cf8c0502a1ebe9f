"""Each kubeconfig is given to the real kubectl too, and the API server says who each of us is."""

import json
import subprocess
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
import yaml

from dev.processes import free_port
from dev.tools import tool
from kubeio.client import Client
from kubeio.errors import ApiError, CredentialsError, UnreachableError
from tests.support.tunnel import Tunnel

WHO = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
REVIEW = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
EXEC_API = "client.authentication.k8s.io/v1"
ANN, BOB = "system:serviceaccount:kubeconfigs:ann", "system:serviceaccount:kubeconfigs:bob"


@pytest.fixture(scope="module")
def tokens(plane):
    for name in ("ann", "bob"):
        plane.ensure_account("kubeconfigs", name)
    return {name: plane.token("kubeconfigs", name) for name in ("ann", "bob")}


@pytest.fixture
def config(plane):
    def build(user, name="only", **cluster):
        cluster = {"server": plane.url, "certificate-authority": str(plane.pki.ca), **cluster}
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": user}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "current-context": name,
        }

    return build


@pytest.fixture
def use(tmp_path, monkeypatch):
    """Saves each file in a folder of its own, named by its place, and lists them in KUBECONFIG."""

    def save(*files):
        paths = [tmp_path / str(index) / "config" for index in range(len(files))]
        for path, content in zip(paths, files, strict=True):
            path.parent.mkdir(exist_ok=True)
            if content is not None:
                path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        monkeypatch.setenv("KUBECONFIG", ":".join(map(str, paths)))
        monkeypatch.setenv("KUBECACHEDIR", str(tmp_path / "cache"))

    return save


def ours(client=None):
    return (client or Client()).create(WHO, REVIEW)["status"]["userInfo"]


def kubectl(*flags):
    command = [tool("kubectl"), *flags, "create", "--raw", WHO, "-f", "-"]
    return subprocess.run(command, input=json.dumps(REVIEW), capture_output=True, text=True)


def agreed(context=None):
    done = kubectl(*([f"--context={context}"] if context else []))
    assert done.returncode == 0, done.stderr
    user = ours(Client(context=context))
    assert user == json.loads(done.stdout)["status"]["userInfo"]
    return user


def plugin(folder, **status):
    """It notes each run in `runs`, and prints `credential`."""
    folder.mkdir(exist_ok=True)
    output = {"apiVersion": EXEC_API, "kind": "ExecCredential", "status": status}
    (folder / "credential").write_text(json.dumps(output))
    script = folder / "plugin"
    script.write_text('#!/bin/sh\necho "$KUBERNETES_EXEC_INFO" >> "$HERE/runs"; cat "$HERE/credential"')
    script.chmod(0o700)
    env = [{"name": "HERE", "value": str(folder)}]
    return {
        "apiVersion": EXEC_API,
        "command": str(script),
        "args": None,
        "env": env,
        "interactiveMode": "Never",
    }


def runs(folder):
    return [json.loads(line) for line in (folder / "runs").read_text().splitlines() if line]


def certificate(plane, name, groups=()):
    pair = plane.pki.user(name, groups)
    return {
        "client-certificate-data": b64encode(pair.cert.read_bytes()).decode(),
        "client-key-data": b64encode(pair.key.read_bytes()).decode(),
    }


def test_the_first_files_context_wins(use, config, tokens):
    use(config({"token": tokens["ann"]}, "staging"), config({"token": tokens["bob"]}, "prod"))
    assert (Client().context, agreed()["username"]) == ("staging", ANN)
    assert (Client(context="prod").context, agreed("prod")["username"]) == ("prod", BOB)


def test_the_first_entry_of_a_name_wins_whole(use, config, tokens):
    use(config({"token": tokens["ann"]}), config({"token": tokens["bob"], "as": "root"}))
    assert agreed()["username"] == ANN


def test_files_may_be_absent_empty_or_partial_and_paths_are_relative_to_each(
    use, config, tokens, plane, tmp_path
):
    whole = config({"tokenFile": "token"}, **{"certificate-authority": "ca.crt"})
    parts = [{key: whole[key]} for key in ("users", "clusters", "contexts", "current-context")]
    use(*parts[:2], None, b"", b"# nothing\n", {"current-context": "", "users": None}, *parts[2:])
    (tmp_path / "0" / "token").write_text(tokens["ann"] + "\n")
    (tmp_path / "1" / "ca.crt").write_bytes(plane.pki.ca.read_bytes())
    assert agreed()["username"] == ANN


SAVED = {
    "UTF-16": lambda config: yaml.safe_dump(config).encode("utf-16"),
    "a BOM and CRLF": lambda config: yaml.safe_dump(config).replace("\n", "\r\n").encode("utf-8-sig"),
    "JSON with tabs": lambda config: json.dumps(config, indent="\t").encode(),
    "a trailing ---": lambda config: f"---\n{yaml.safe_dump(config)}---\n".encode(),
    "a second document": lambda config: f"{yaml.safe_dump(config)}---\ncurrent-context: other\n".encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_file_is_read_however_it_was_saved(use, config, tokens, how):
    use(SAVED[how](config({"token": tokens["ann"]})))
    assert agreed()["username"] == ANN


def test_impersonation_carries_groups_uid_and_extra(use, config, plane):
    extra = {"example.com/Scope": ["a, b", "c"]}
    acting = {"as": "zoë", "as-uid": "7", "as-groups": ["one, two", "three"], "as-user-extra": extra}
    use(config(certificate(plane, "admin", ["system:masters"]) | acting))
    assert agreed() == {
        "username": "zoë",
        "uid": "7",
        "groups": ["one, two", "three", "system:authenticated"],
        "extra": {"example.com/scope": ["a, b", "c"]},
    }
    with pytest.raises(ApiError, match='User "zoë" cannot create'):
        Client().create("/api/v1/nodes", {"metadata": {"name": "never"}})


def test_a_token_file_wins_over_an_old_token_while_it_exists(use, config, tokens, tmp_path):
    use(config({"token": tokens["ann"], "tokenFile": str(tmp_path / "token")}))
    assert agreed()["username"] == ANN
    (tmp_path / "token").write_text(tokens["bob"])
    assert agreed()["username"] == BOB


def test_an_oidc_providers_token_is_used(use, config, tokens, plane):
    settings = {"id-token": tokens["ann"], "client-id": "any", "idp-issuer-url": plane.url}
    use(config({"auth-provider": {"name": "oidc", "config": settings}}))
    assert agreed()["username"] == ANN


def test_the_servers_name_is_checked_unless_the_file_says_otherwise(use, config, tokens):
    user = {"token": tokens["ann"]}
    for cluster in ({"tls-server-name": "elsewhere"}, {"certificate-authority": None}):
        use(config(user, **cluster))
        assert kubectl().returncode == 1
        with pytest.raises(UnreachableError, match="certificate"):
            ours()
    for cluster in (
        {"tls-server-name": "localhost"},
        {"certificate-authority": None, "insecure-skip-tls-verify": True},
    ):
        use(config(user, **cluster))
        assert agreed()["username"] == ANN


def test_a_proxys_password_is_sent_and_never_shown(use, config, tokens, plane, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "*")
    with Tunnel(plane.port, "me:s3cret@/") as proxy:
        use(config({"token": tokens["ann"]}, **{"proxy-url": f"http://me:s3cret%40%2F@{proxy.address}"}))
        assert (agreed()["username"], proxy.tunnels) == (ANN, 2)
        use(config({"token": tokens["ann"]}, **{"proxy-url": f"http://me:s3cret@{proxy.address}"}))
        with pytest.raises(UnreachableError, match="407") as refusal:
            ours()
    assert "s3cret" not in str(refusal.value)


def test_a_proxy_may_speak_tls_itself(use, config, plane):
    with Tunnel(plane.port, "me:pw", plane.pki.server()) as proxy:
        use(config(certificate(plane, "carol"), **{"proxy-url": f"https://me:pw@{proxy.address}"}))
        assert (agreed()["username"], proxy.tunnels) == ("carol", 2)


def test_the_environments_proxy_is_not_for_a_loopback_server(use, config, tokens, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("NO_PROXY", "other.test")
    use(config({"token": tokens["ann"]}))
    assert agreed()["username"] == ANN


def test_no_credential_goes_to_a_plain_http_server(use, config, plane):
    with Tunnel(plane.port, "") as server:
        use(config({"token": "s3cret"}, server=f"http://{server.address}"))
        assert kubectl().returncode == 1
        with pytest.raises(ApiError):
            ours()
    assert server.authorizations == [None, None]


@pytest.mark.parametrize(
    ("user", "cluster", "cause"),
    [
        ({}, {"proxy-url": "socks5://me:s3cret@127.0.0.1:1"}, "proxy-url names a SOCKS proxy"),
        ({}, {"proxy-url": "http://me:s3cret/@127.0.0.1:1"}, "proxy-url is not a valid URL"),
        ({"auth-provider": {"name": "azure"}}, {}, "the auth-provider 'azure' is not supported"),
        ({"as-groups": ["admins"]}, {}, "but no `as`"),
        ({"as": "a\nb"}, {}, "a name to impersonate has a line break"),
        ({"token": ["s3cret"]}, {}, r"in the user 'only': Expected `str`, got `array` - at `\$.token`"),
        ({"client-certificate-data": "s3cret!"}, {}, "client-certificate-data is not base64"),
        ({"client-certificate-data": "s3cretAA"}, {}, "not a pair in unencrypted PEM"),
        ({"tokenFile": "/no/such/token"}, {}, "No such file or directory: '/no/such/token'"),
        ({}, {"certificate-authority-data": "AAAA"}, "holds no PEM certificate"),
        ({}, {"insecure-skip-tls-verify": True}, "both a certificate-authority and insecure-skip"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(use, config, user, cluster, cause):
    use(config(user, **cluster))
    with pytest.raises(CredentialsError, match=cause) as refusal:
        Client()
    assert "s3cret" not in str(refusal.value)


def test_a_missing_context_is_never_replaced_by_another(use, config):
    use({"current-context": "gone"}, config({}))
    with pytest.raises(CredentialsError, match="no context 'gone'"):
        Client()


def test_a_401_does_not_move_a_client_to_another_context(use, config, tokens):
    prod = config({"token": tokens["bob"]}, "prod")
    use(config({"token": "expired"}, "staging"), prod)
    client = Client()
    use(config({"token": tokens["ann"]}, "staging") | {"current-context": "prod"}, prod)
    assert (ours(client)["username"], client.context) == (ANN, "staging")


@pytest.mark.parametrize("lasts", ["for ever", "four minutes"])
def test_a_plugin_runs_once_for_all_clients(use, config, tokens, tmp_path, lasts):
    soon = (datetime.now(UTC) + timedelta(minutes=4)).isoformat()
    expiry = {} if lasts == "for ever" else {"expirationTimestamp": soon}
    use(config({"exec": plugin(tmp_path, token=tokens["ann"], **expiry)}))
    with ThreadPoolExecutor(4) as pool:
        assert {user["username"] for user in pool.map(ours, [None] * 8)} == {ANN}
    assert len(runs(tmp_path)) == 1


def test_a_plugin_runs_again_when_its_token_is_refused(use, config, tokens, tmp_path):
    use(config({"exec": plugin(tmp_path, token="revoked")}))
    first, second = Client(), Client()
    plugin(tmp_path, token=tokens["bob"])
    assert (ours(first)["username"], ours(second)["username"], len(runs(tmp_path))) == (BOB, BOB, 2)


def test_a_plugin_beside_the_file_is_told_what_kubectl_tells_it(use, config, tokens, tmp_path):
    settings = plugin(tmp_path / "0", token=tokens["ann"]) | {
        "command": "./plugin",
        "provideClusterInfo": True,
    }
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}
    use(config({"exec": settings}, extensions=[extension]))
    assert agreed()["username"] == ANN
    by_kubectl, by_us = runs(tmp_path / "0")
    assert by_us == by_kubectl


def test_a_plugin_is_not_run_for_a_user_with_other_credentials(use, config, tokens, plane, tmp_path):
    for own, name in (({"token": tokens["ann"]}, ANN), (certificate(plane, "carol"), "carol")):
        use(config({"exec": plugin(tmp_path, token=tokens["bob"]), **own}))
        assert agreed()["username"] == name
    assert not (tmp_path / "runs").exists()


def test_a_plugins_certificate_is_presented_and_replaced_when_it_expires(use, config, plane, tmp_path):
    def issue(name, expiry):
        pair = plane.pki.user(name, [])
        pems = {"clientCertificateData": pair.cert.read_text(), "clientKeyData": pair.key.read_text()}
        return plugin(tmp_path, **pems, expirationTimestamp=expiry)

    use(config({"exec": issue("carol", "2020-01-01T00:00:00Z")}))
    client = Client()
    assert ours(client)["username"] == "carol"
    issue("dave", "2999-01-01T00:00:00Z")
    assert (ours(client)["username"], agreed()["username"]) == ("dave", "dave")
