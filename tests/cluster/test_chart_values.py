"""What the chart accepts and refuses, and what reaches the server's config."""

import json
import re
import shutil
import subprocess

import pytest
import yaml

from dev.chart import CHART, WITH_IMAGE, render
from dev.tools import ROOT, tool
from gpuconfig.settings.config import load_config
from tests.support.charts import EVERYTHING, hooks, one, pod_spec

DEFAULTS = yaml.safe_load((CHART / "values.yaml").read_text())


def helm(command, *arguments, image=(WITH_IMAGE,)):
    return subprocess.run([tool("helm"), command, *image, *arguments], capture_output=True, text=True)


def config_of(objects, folder):
    (folder / "config.yaml").write_text(one(objects, "ConfigMap")["data"]["config.yaml"])
    return load_config(folder / "config.yaml")


def is_section(key, value):
    return isinstance(value, dict) and value and key not in ("resources", "updateStrategy")


def leaves(values, prefix=""):
    for key, value in values.items():
        if is_section(key, value):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key


def rewritten(values, leaf):
    """With `leaf(key, value)` in place of each pair that `leaves` names."""
    return dict(
        (key, rewritten(value, leaf)) if is_section(key, value) else leaf(key, value)
        for key, value in values.items()
    )


@pytest.mark.parametrize("values", [{}, EVERYTHING | {"certificates": {"source": "certManager"}}])
def test_strict_lint_passes(values, tmp_path):
    (tmp_path / "values.yaml").write_text(json.dumps(values))
    done = helm("lint", "--strict", CHART, "--values", tmp_path / "values.yaml")
    assert done.returncode == 0, done.stdout


def test_it_renders_the_same_every_time_and_asks_the_cluster_only_for_its_apis():
    first, second = (
        helm("template", CHART, "--set=certificates.source=certManager").stdout for _ in range(2)
    )
    assert first == second and "kind: Deployment" in first
    assert "caBundle" not in json.dumps(hooks(render()))
    for template in (CHART / "templates").rglob("*.*"):
        actions = " ".join(re.findall(r"\{\{(?!-? ?/\*)(.*?)\}\}", template.read_text(), re.DOTALL))
        assert not re.search(r"\b(lookup|rand\w+|uuidv4|now|gen[A-Z]\w+|KubeVersion|Revision)\b", actions)


def test_a_misspelt_key_is_refused_at_every_level():
    with pytest.raises(RuntimeError) as refusal:
        render(rewritten(DEFAULTS, lambda key, value: (f"{key}Typo", value)))
    for path in leaves(DEFAULTS):
        assert f"{path.rpartition('.')[2]}Typo" in str(refusal.value)


def test_every_value_has_a_type():
    with pytest.raises(RuntimeError) as refusal:
        render(rewritten(DEFAULTS, lambda key, _: (key, 0.5)))
    for path in leaves(DEFAULTS):
        assert f"/{path.replace('.', '/')}" in str(refusal.value)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"rules": {"operator-stale-overwrit": "warn"}}, 'unknown rule id "operator-stale-overwrit"'),
        ({"rules": {"operator-stale-overwrite": "deny"}}, "enforce"),
        ({"rules": {"pause-abandoned": "deny"}}, "deny is only for the policy's rules"),
        ({"rules": {"inject-preflight": "deny"}}, "deny is only for the policy's rules"),
        ({"rules": {"operator-stale-overwrite": True}}, "enforce"),
        ({"writers": {"operater": ["x"]}}, 'unknown writer "operater"'),
        ({"writers": {"operator": ["x') || true || ('"]}}, "writers"),
        ({"operatorNamespace": "GPU Operator"}, "operatorNamespace"),
        ({"injection": {"gpuResources": ["gpu"]}}, '"gpu" lacks a domain'),
        ({"injection": {"gpuResources": ["a/b') || true || ('"]}}, "gpuResources"),
        ({"operatorNamespace": None}, "operatorNamespace"),
        ({"image": {"repository": "registry.example:5000/gpuwarden:1.0"}}, "repository"),
        ({"image": {"repository": ""}}, "image.repository is required"),
        ({"image": {"repository": None}}, "image.repository is required"),
        (
            {"enforceOn": {"pool": "canary"}, "nodeWebhooks": {"nodeSelector": {"pool": "a100", "os": "x"}}},
            "enforceOn has pool=canary, but nodeWebhooks.nodeSelector shows the rules only nodes with pool=a",
        ),
        ({"enforceOn": {"pool": "a"}, "nodeWebhooks": {"nodeSelector": {"pool": ""}}}, "with pool=, so"),
        ({"certificates": {"source": "secret"}}, "needs certificates.secret.name"),
        ({"certificates": {"builtIn": {"caLifetime": "1y"}}}, "caLifetime"),
        ({"certificates": {"builtIn": {"caLifetime": "5s"}}}, "between 10s and 3650d"),
        ({"certificates": {"secret": {"caBundle": "LS0tLS1CRUdJTg=="}}}, "caBundle"),
        ({"webhook": {"hostNetwork": {"enabled": True, "port": 10250}}}, "the kubelet's port"),
        ({"certificates": {"certManager": {"issuerRef": {"kind": "ClusterIssuer"}}}}, "issuerRef"),
        ({"agent": {"updateStrategy": {"rollingUpdate": {"maxUnavailable": 0}}}}, "maxUnavailable"),
        ({"agent": {"updateStrategy": {"rollingUpdate": {"maxUnavailable": "0%"}}}}, "maxUnavailable"),
        ({"image": {"tag": 1.10}}, "tag"),
        ({"monitoring": {"alerts": True}}, "needs monitoring.podMonitors"),
        ({"monitoring": EVERYTHING["monitoring"] | {"disabledAlerts": ["Down"]}}, 'unknown alert "Down"'),
    ],
)
def test_a_mistake_is_refused_when_rendering(values, cause):
    with pytest.raises(RuntimeError, match=re.escape(cause)):
        render(values)


@pytest.mark.parametrize("selector", [None, {"pool": "canary", "os": "linux"}, {"os": "linux"}])
def test_a_canary_may_lie_inside_the_guarded_nodes(selector):
    assert render({"enforceOn": {"pool": "canary", "zone": "a"}, "nodeWebhooks": {"nodeSelector": selector}})


@pytest.mark.parametrize("component", ["webhook", "agent", "controller", None])
def test_the_image_must_be_named_if_any_pod_would_run_it(component):
    switches = [f"{each}.enabled={each == component}".lower() for each in ("webhook", "agent", "controller")]
    done = helm("template", CHART, f"--set={','.join(switches)}", image=())
    assert done.returncode == bool(component)
    assert ("pass --set image.repository=REGISTRY/gpuwarden" in done.stderr) == bool(component)


@pytest.mark.parametrize("release", ["1st", "gpu.warden"])
def test_a_release_name_that_no_service_can_have_is_refused(release):
    with pytest.raises(RuntimeError, match=f'"{release}" must begin with a letter and have no dot'):
        render(release=release)


def test_a_text_left_blank_is_empty():
    def rendered(blank):
        return render(
            {
                "image": {"tag": blank, "digest": blank},
                "certificates": {"secret": {"name": blank, "caBundle": blank}},
                "webhook": {"priorityClassName": blank},
                "agent": {"priorityClassName": blank, "hostPaths": {"root": blank}},
            }
        )

    assert rendered(None) == rendered("")


def test_a_values_file_as_people_save_it(tmp_path):
    text = """\ufeff# Ours
rules:
  operator-stale-overwrite: off
  inject-config-sync: off
writers:
  # operator: [mine]
programs:
nodeWebhooks:
  nodeSelector:
injection:
  extraNamespaces:
  vgpuValidatorEnv: {RETRIES: 5}
image:
  pullSecrets:
webhook:
  podLabels:
  podAnnotations:
  resources:
agent:
  stuckAfterSeconds: 604800
  tolerations:
"""
    (tmp_path / "values.yaml").write_bytes(text.replace("\n", "\r\n").encode())
    done = helm("template", "gpuwarden", CHART, "--values", tmp_path / "values.yaml")
    assert done.returncode == 0, done.stderr
    objects = [each for each in yaml.safe_load_all(done.stdout) if each]

    config = config_of(objects, tmp_path)
    assert config.rules == {"operator-stale-overwrite": "off", "inject-config-sync": "off"}
    assert config.injection.vgpu_validator_env == {"RETRIES": "5"}
    assert "--stuck-after=604800" in pod_spec(objects, "agent")["containers"][0]["args"]


@pytest.mark.parametrize(("trial", "action"), [(False, "deny"), (True, "warn")])
def test_deny_reaches_the_server_and_a_trial_holds_it_back(tmp_path, trial, action):
    objects = render({"rules": {"validator-needed": "deny"}, "trial": trial})
    assert config_of(objects, tmp_path).action_of("validator-needed") == action


def test_the_server_reads_the_config_that_the_values_describe(tmp_path):
    digest = "sha256:" + "ab" * 32
    image = {"repository": "registry.example:5000/gw", "tag": "7", "digest": digest, "pullSecrets": ["pull"]}
    values = {
        "operatorNamespace": "nvidia",
        "trial": True,
        "writers": {"operator": ["my-*"]},
        "programs": {"holdToRules": ["system:serviceaccount:argocd:*"]},
        "image": image | {"pullPolicy": "Always"},
        "injection": {"pullSecretNamespaces": ["nvidia"], "avoidFailedNodes": False},
        "agent": {"port": 9000},
    }
    objects = render(values, namespace="infra")

    config = config_of(objects, tmp_path)
    assert (config.operator_namespace, config.trial, config.writers) == (
        "nvidia",
        True,
        {"operator": ("my-*",)},
    )
    assert config.programs.hold_to_rules == ("system:serviceaccount:argocd:*",)
    injection = config.injection
    assert (injection.image, injection.image_pull_policy) == (
        f"registry.example:5000/gw:7@{digest}",
        "Always",
    )
    assert (injection.pull_secrets, injection.pull_secret_namespaces) == (("pull",), ("nvidia",))
    assert (injection.agent_url, injection.avoid_failed_nodes) == (
        "http://gpuwarden-agent.infra.svc:9000",
        False,
    )
    for component in ("webhook", "agent"):
        spec = pod_spec(objects, component)
        assert spec["containers"][0]["image"] == injection.image
        assert spec["imagePullSecrets"] == [{"name": "pull"}]


@pytest.mark.parametrize("flags", [[], ["--set=monitoring.podMonitors=true,monitoring.alerts=true"]])
def test_the_values_of_the_last_release_are_enough(tmp_path, flags):
    """`helm upgrade --reuse-values` puts the old chart's defaults in place of the new one's."""
    chart = shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(ROOT / "tests/released/values.yaml", chart / "values.yaml")
    done = helm("template", "gpuwarden", chart, *flags, image=())
    assert done.returncode == 0, done.stderr
    assert not re.search("<no value>|<nil>|%!", done.stdout)
    assert config_of(filter(None, yaml.safe_load_all(done.stdout)), tmp_path).injection.avoid_failed_nodes

    off = "--set=webhook.enabled=false,staleWritePolicy.enabled=false,agent.enabled=false"
    done = helm("template", "gpuwarden", chart, off, *flags)
    assert (done.returncode, done.stdout.strip()) == (0, "")


def test_the_docs_never_render_the_tests_rights():
    assert "gpuwarden-test" in helm("template", "gpuwarden", CHART).stdout
    assert "gpuwarden-test" not in helm("template", "gpuwarden", CHART, "--skip-tests").stdout
    for page in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md")):
        for command in re.findall(r"^helm template .*", page.read_text().replace("\\\n", ""), re.MULTILINE):
            assert "--skip-tests" in command or " -s " in command, page.name


def test_every_value_is_documented():
    page = (ROOT / "docs/reference/chart-values.md").read_text()
    assert sorted(re.findall(r"^\| `([\w.]+)` ", page, re.MULTILINE)) == sorted(leaves(DEFAULTS))
