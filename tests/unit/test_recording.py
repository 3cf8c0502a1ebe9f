"""What the server keeps of a review, before any of it is sent."""

import json
from datetime import UTC, datetime

import pytest

from dev import operand_pods
from dev.reviews import account_user, node_review
from gpuconfig.settings.config import Config
from kubeio.stored import UnreadableError
from webhook.hooks import build_hooks, route_of
from webhook.recording.counts import Counts, Tally, decode, encode, with_batch
from webhook.recording.repeats import Repeats
from webhook.recording.wording import events_of, log_fields
from webhook.recording.writes import write_of
from webhook.review import parse_review

PLUGIN = "nvidia.com/gpu.deploy.device-plugin"
DCGM = "nvidia.com/gpu.deploy.dcgm"
OPERATOR, DRIVER = account_user("gpu-operator"), account_user("nvidia-driver")
NOON = datetime(2026, 3, 31, 12, tzinfo=UTC)
DAY = 86400


def noted(review, after=0, config=None, route=None):
    config = Config.model_validate(config or {})
    request = parse_review(json.dumps(review).encode())
    verdict = build_hooks(config)[route or route_of(request, config)].judge(request)
    return write_of(request, verdict, NOON.timestamp() + after)


def write(user, live, patch, after=0, config=None, node="gpu-1"):
    return noted(node_review(user, live, patch, {"metadata": {"name": node}}), after, config)


def told(*arguments, **options):
    found = write(*arguments, **options)
    return [(each["reason"], each["type"], each["message"]) for each in events_of(found)] if found else []


@pytest.mark.parametrize(
    ("user", "key", "live", "sent", "words"),
    [
        ("alice", PLUGIN, "true", "false", '"true" to "false"'),
        ("alice", PLUGIN, "false", None, '"false" to absent'),
        ("alice", "nvidia.com/gpu.deploy.operands", None, "false", 'absent to "false"'),
        ("alice", "nvidia.com/mig.config", "all-1g.10gb", "all-disabled", '"all-1g.10gb" to "all-disabled"'),
        ("alice", "nvidia.com/device-plugin.config", "a", None, '"a" to absent'),
        ("alice", "nvidia.com/vgpu.config", "a", "", '"a" to ""'),
        ("alice", "nvidia.com/gpu.workload.config", None, "container", 'absent to "container"'),
        ("system:serviceaccount:ci:bot", "nvidia.com/cc.mode", "off", "on", '"off" to "on"'),
        (OPERATOR, PLUGIN, "true", None, '"true" to absent'),
        (DRIVER, "nvidia.com/gpu.deploy.driver", "true", "pre-installed", '"true" to "pre-installed"'),
    ],
)
def test_a_change_of_a_setting_names_the_user_and_both_values(user, key, live, sent, words):
    ((_, _, message),) = told(user, {key: live} if live else {}, {key: sent})
    assert message.startswith(f"{user} asked to change {key} from {words}.")


@pytest.mark.parametrize(
    ("user", "live", "patch"),
    [
        ("alice", {}, {"nvidia.com/gpu.product": "H100", "pool": "a"}),
        ("alice", {}, {"nvidia.com/mig.confg": "all-disabled"}),
        (OPERATOR, {DCGM: ""}, {PLUGIN: "true", DCGM: "true", "nvidia.com/mig.config": "all-disabled"}),
        (OPERATOR, {}, {"nvidia.com/gpu-driver-upgrade-state": "upgrade-done"}),
        (DRIVER, {PLUGIN: "true"}, {PLUGIN: "paused-for-driver-upgrade", DCGM: ""}),
        (DRIVER, {PLUGIN: "mine_paused-for-driver-upgrade"}, {PLUGIN: "mine"}),
        (account_user("nvidia-mig-manager"), {}, {PLUGIN: "paused-for-mig-change"}),
    ],
)
def test_other_labels_pauses_and_defaults_make_no_event(user, live, patch):
    assert told(user, live, patch) == []


def test_a_denial_tells_of_every_setting_that_was_refused_with_it():
    ((reason, kind, message),) = told("alice", {PLUGIN: "true"}, {PLUGIN: "False", DCGM: "false"})
    assert (reason, kind) == ("LabelChangeDenied", "Warning")
    assert message.startswith(
        f'alice asked to change {PLUGIN} from "true" to "False", {DCGM} from absent to "false". '
        "Denied: [deploy-near-miss] "
    )


def test_a_repair_names_the_stored_value_and_is_no_change_of_a_setting():
    arguments = (DRIVER, {PLUGIN: "false"}, {PLUGIN: "true"})
    ((reason, kind, message),) = told(*arguments)
    assert (reason, kind) == ("LabelChangeRepaired", "Normal")
    assert (
        f'from "false" to "true". Repaired: [manager-opt-out] {PLUGIN}: "false" in place of "true"' in message
    )
    assert write(*arguments).settings == ()


@pytest.mark.parametrize("config", [{"trial": True}, {"enforceOn": {"pool": "canary"}}])
def test_a_rule_that_is_held_back_says_what_it_would_have_done(config):
    live, patch = {PLUGIN: "paused-for-mig-change"}, {PLUGIN: "true"}
    ((reason, _, message),) = told(DRIVER, live, patch, config=config)
    assert reason == "LabelChangeWarned" and "(not enforced; would be repaired)" in message


def test_a_dry_run_and_a_write_that_the_guard_leaves_to_the_policy_leave_nothing():
    review = node_review("alice", {}, {PLUGIN: "False"})
    assert noted(review, route="/mutate/nodes") is None
    assert noted(review) is not None
    review["request"]["dryRun"] = True
    assert noted(review) is None


@pytest.mark.parametrize(("version", "is_noted"), [("7", True), ("", True), ("6", False), ("8", False)])
def test_a_write_that_is_locked_to_another_version_leaves_nothing(version, is_noted):
    review = node_review(DRIVER, {PLUGIN: "false"}, {PLUGIN: "true"})
    review["request"]["object"]["metadata"]["resourceVersion"] = version
    assert (noted(review) is not None) is is_noted


def test_a_long_write_is_split_so_that_no_value_is_cut_off():
    keys = [f"nvidia.com/gpu.deploy.operand-{number}" for number in range(17)]
    messages = [each[2] for each in told(DRIVER, dict.fromkeys(keys, "false"), dict.fromkeys(keys, "true"))]
    assert 1 < len(messages) < 8 and all(each.endswith("on this node.") for each in messages)
    for key in keys:
        (message,) = (each for each in messages if f'{key} from "false" to "true"' in each)
        assert f'{key}: "false" in place of "true"' in message


def test_a_huge_write_makes_few_events_and_its_text_stays_text():
    text = "\x1b[2J\n" * 5000
    found = write(text, {}, {f"nvidia.com/gpu.deploy.{number}{text[:500]}": text for number in range(300)})
    messages = [event["message"] for event in events_of(found)]
    assert len(messages) <= 101 and all(each.isprintable() and each.endswith(".") for each in messages)
    assert " more." in messages[-1]
    assert len(json.dumps(log_fields(found))) < 100_000


def test_an_event_has_the_time_of_the_review():
    (event,) = events_of(write("alice", {}, {PLUGIN: "false"}))
    assert event["firstTimestamp"] == event["lastTimestamp"] == "2026-03-31T12:00:00Z"


def repeats_among(*writes):
    repeats = Repeats()
    return [repeats.is_repeat(each) for each in writes]


def test_the_same_user_node_and_change_is_merged_for_five_seconds():
    writes = [write("alice", {}, {PLUGIN: "false"}, after) for after in (0, 0.1, 4.9, 5.1, 6)]
    assert repeats_among(*writes) == [False, True, True, False, True]


def test_another_user_node_or_change_is_not_merged_and_does_not_hide_a_repeat():
    first = write("alice", {}, {PLUGIN: "false"})
    others = [
        write("bob", {}, {PLUGIN: "false"}),
        write("alice", {}, {PLUGIN: "false"}, node="gpu-2"),
        write("alice", {}, {PLUGIN: "true"}),
    ]
    assert repeats_among(first, *others, first) == [False, False, False, False, True]


def test_a_label_that_goes_there_and_back_and_there_again_ends_on_the_right_value():
    off, on = (
        write("alice", {PLUGIN: "true"}, {PLUGIN: "false"}),
        write("bob", {PLUGIN: "false"}, {PLUGIN: "true"}),
    )
    assert repeats_among(off, on, off, off) == [False, False, False, True]


def test_the_pods_of_one_owner_are_not_merged_and_make_no_event():
    pod = noted(
        operand_pods.pod_review(operand_pods.device_plugin_pod()), config={"injection": {"image": "g:1"}}
    )
    assert repeats_among(pod, pod) == [False, False]
    assert events_of(pod) == []


def tally(*writes):
    batch = Tally()
    for each in writes:
        batch.count(each)
    return batch


def stale(after=0, node="gpu-1"):
    live = {PLUGIN: "false", DCGM: "false"}
    return write(OPERATOR, live, dict.fromkeys(live, "true"), after, node=node)


def test_a_write_counts_once_on_its_day_and_the_latest_three_are_examples():
    batch = tally(*(stale(after, f"gpu-{n}") for n, after in enumerate([-DAY, 3, 1, 2, -2])))
    (row,) = json.loads(encode(with_batch(Counts(NOON), "a", 1, batch, NOON))["counts.json"])["rows"]
    assert row["days"] == {"2026-03-30": 1, "2026-03-31": 4}
    assert [each["name"] for each in row["examples"]] == ["gpu-1", "gpu-3", "gpu-2"]


def test_a_batch_is_added_once_however_often_it_is_sent():
    counts = Counts(NOON)
    for replica, number in [("a", 1), ("a", 1), ("b", 1), ("a", 1), ("a", 2), ("b", 1)]:
        counts = with_batch(counts, replica, number, tally(stale()), NOON)
    assert [sum(row.days.values()) for row in counts.rows] == [3]


def test_days_and_examples_older_than_thirty_days_go():
    batch = tally(stale(-31 * DAY, "old"), stale(-30 * DAY), write("alice", {}, {DCGM: "x"}, -31 * DAY))
    (row,) = with_batch(Counts(NOON), "a", 1, batch, NOON).rows
    assert [str(day) for day in row.days] == ["2026-03-01"]
    assert [each.name for each in row.examples] == ["gpu-1"]


def test_the_largest_counts_fit_in_half_a_config_map_and_keep_every_number():
    text, batch = "\U0001f600" * 9999, Tally()
    sample = write(text, {}, {DCGM: text}, node=text)
    for number in range(300):
        for day in range(40):
            verdict = type(sample.verdict)(f"writer-{number}", sample.verdict.rulings[:1])
            batch.count(sample._replace(at=sample.at - day * DAY, verdict=verdict))
    counts = with_batch(Counts(NOON), "a", 1, batch, NOON)
    for number in range(70):
        counts = with_batch(counts, f"replica-{number}", 1, tally(stale()), NOON)
    data = encode(counts)
    assert len(data["counts.json"].encode()) <= 524288
    assert sum(sum(row.days.values()) for row in decode(data).rows) == 300 * 31 + 70
    assert len(decode(data).batches) == 64


FORMAT_1 = """{"started": "2026-03-01T08:00:00Z", "batches": {"a": 4}, "rows": [
  {"rule": "a-later-rule", "writer": "person", "outcome": "warned", "ifEnforced": "denied",
   "days": {"2026-03-30": 7}, "examples": [
     {"time": "2026-03-30T09:00:00Z", "user": "alice", "kind": "Node", "name": "gpu-1", "message": "m"}]}]}"""


@pytest.mark.parametrize("text", [FORMAT_1, "\ufeff" + FORMAT_1.replace("\n", "\r\n")])
def test_format_1_is_read_and_written_whole_with_rules_that_this_release_lacks(text):
    counts = with_batch(decode({"version": "1", "counts.json": text}), "b", 1, Tally(), NOON)
    assert json.loads(encode(counts)["counts.json"]) == json.loads(FORMAT_1)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"version": "2", "counts.json": FORMAT_1}, "it has version 2"),
        ({"counts.json": FORMAT_1}, "damaged"),
        ({"version": "1"}, "damaged"),
        ({"version": "1", "counts.json": FORMAT_1[:-5]}, "damaged"),
        ({"version": "1", "counts.json": FORMAT_1.replace(": 7", ': "7"')}, "Expected `int`"),
        ({"version": "1", "counts.json": FORMAT_1.replace("09:00:00Z", "09:00:00")}, "without a zone"),
        *(
            ({"version": "1", "counts.json": FORMAT_1.replace(time, odd)}, "outside the calendar")
            for time, odd in [
                ("2026-03-30T09:00:00Z", "0001-01-01T00:00:00+09:00"),
                ("2026-03-01T08:00:00Z", "9999-12-31T23:00:00-09:00"),
            ]
        ),
    ],
)
def test_other_content_is_refused_by_its_cause(data, cause):
    with pytest.raises(UnreadableError, match=cause):
        decode(data)
