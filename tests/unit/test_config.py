import pytest

from gpuconfig.settings.config import ConfigError, load_config


def load(tmp_path, data):
    (tmp_path / "config").write_bytes(data)
    return load_config(tmp_path / "config")


@pytest.mark.parametrize(
    "data",
    [
        b"operatorNamespace: gpu\nrules:\n  manager-opt-out: off\n",
        b"\xef\xbb\xbf# ours\r\n---\r\noperatorNamespace: gpu\r\nwriters:\r\n"
        b"rules: {manager-opt-out: 'off'}\r\n",
        b'\xef\xbb\xbf{\n\t"operatorNamespace": "gpu",\n\t"rules": {"manager-opt-out": "off"}\n}',
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, data):
    config = load(tmp_path, data)
    assert config.operator_namespace == "gpu"
    assert (config.action_of("manager-opt-out"), config.action_of("operator-opt-out")) == ("off", "enforce")


def test_a_file_of_comments_is_the_defaults(tmp_path):
    assert load(tmp_path, b"# nothing yet\n").operator_namespace == "gpu-operator"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"operator_namespace: a", 'unknown key "operator_namespace"; the nearest is "operatorNamespace"'),
        (
            b"rules: {manager-optout: warn}",
            'unknown rule id "manager-optout"; the nearest is "manager-opt-out"',
        ),
        (b"writers: {mig: [a]}", 'unknown writer "mig"; the nearest is "mig-manager"'),
        (
            b"rules: {manager-opt-out: deny}",
            "rules: manager-opt-out is no rule of the policy, so it takes enforce, warn or off",
        ),
        (b"writers: {operator: ['a|b']}", "writers.operator.0: String should match"),
        (b"enforceOn: {pool=canary: ''}", 'enforceOn: no node can have the label "pool=canary" set to ""'),
        (b"enforceOn: {pool: 'a, b'}", 'no node can have the label "pool" set to "a, b"'),
        (b"trial: true\ntrial: false", 'line 2: the key "trial" appears twice'),
        (b"rules: [\n", "line 2"),
        (b"- a", "valid dictionary"),
        (b"trial: \xff", "not UTF-8"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(b"#" * (2**20 + 1), "limit of 1 MiB", id="large"),
        (b"a: &a [*a]", "aliases"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, data, cause):
    with pytest.raises(ConfigError) as error:
        load(tmp_path, data)
    assert cause in str(error.value)
