"""What takes more than one probe to see."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dev.tools import ROOT
from gpulabels.keys import is_valid_value
from nodeagent.gpus.gfd import is_complete, label_value, whole_gpu_values
from nodeagent.gpus.health import Judge
from nodeagent.gpus.held import HeldFailure
from nodeagent.gpus.mig import profile_name
from nodeagent.gpus.readings import Fabric, Gpu, Probe, Query, Remaps
from nodeagent.gpus.severity import REASONS, Severities, parse_override
from nodeagent.gpus.signals import GpuFinding, GpuVerdict
from nodeagent.gpus.sysfs import BusGpu, bus_gpus, vgpu_guest
from nodeagent.gpus.verdicts import Health

NO_DRIVER = Probe(errors={Query.INIT: "DRIVER_NOT_LOADED"})


def card(letter, index=0, **readings):
    return Gpu(index, **{"uuid": f"GPU-{letter}", "name": "T4", "pci_address": f"slot-{letter}", **readings})


def probe(*gpus):
    return Probe(count=len(gpus), gpus=list(gpus))


def cards(letters):
    return probe(*(card(letter, index) for index, letter in enumerate(letters)))


def recorded(reason, gpu=None):
    return HeldFailure(gpu, GpuFinding(GpuVerdict.FAILED, reason, "as recorded"), 0)


def verdicts(judge, *probes, bus=()):
    return [judge.assess(each, bus).verdict for each in probes]


def test_a_missing_gpu_fails_at_the_second_probe_and_is_named_though_the_rest_were_renumbered():
    judge = Judge()
    assert verdicts(judge, cards("abc"), cards("ac"), cards("ac")) == ["healthy", "not-ready", "failed"]
    assert judge.health.message == "GPU 1 (GPU-b, slot-b): missing from NVML, which listed it before"
    assert verdicts(judge, cards("ac"), *[cards("abc")] * 3) == [*["failed"] * 3, "healthy"]


def test_blips_do_not_add_up():
    hang = probe(card("a", errors={Query.ECC: "HUNG"}), card("b", 1))
    assert "failed" not in verdicts(
        Judge(), cards("ab"), cards("a"), cards("ab"), cards("a"), hang, cards("ab"), hang
    )


def test_a_pause_between_two_hangs_makes_them_two_first_ones():
    judge, hang = Judge(), Probe(errors={Query.INIT: "HUNG"})
    judge.assess(hang, ())
    judge.suspend("Maintenance", "paused")
    assert verdicts(judge, hang, hang) == ["not-ready", "failed"]


def test_losing_every_gpu_fails_and_never_having_one_does_not():
    assert verdicts(Judge(), cards("a"), cards(""), cards("")) == ["healthy", "not-ready", "failed"]
    assert verdicts(Judge(), cards(""), cards("")) == ["not-ready"] * 2


@pytest.mark.parametrize("after", ["ax", "xy", "abc", "ba"])
def test_replaced_added_or_reordered_cards_are_no_loss(after):
    assert verdicts(Judge(), cards("ab"), cards(after), cards(after)) == ["healthy"] * 3


def test_a_card_replaced_in_its_slot_does_not_take_the_blame_for_another():
    judge = Judge()
    verdicts(judge, cards("ab"), probe(card("x", pci_address="slot-b")))
    assert judge.health.message.startswith("GPU 0 (GPU-a, slot-a): missing")


def test_gpus_that_move_to_passthrough_are_no_loss():
    judge = Judge(cards("ab").gpus)
    bus = [BusGpu("slot-a", "compute", False), BusGpu("slot-b", "compute", True)]
    assert verdicts(judge, cards("a"), cards("a"), bus=bus) == ["healthy"] * 2
    bus[0] = BusGpu("slot-a", "compute", True)
    assert judge.assess(NO_DRIVER, bus).reason == "Passthrough"
    assert judge.known == []


def test_an_absent_driver_is_no_fault_of_the_gpus_on_the_bus():
    bus = [BusGpu("slot-a", "compute", False)]
    assert verdicts(Judge(cards("a").gpus), NO_DRIVER, NO_DRIVER, NO_DRIVER, bus=bus) == ["not-ready"] * 3


@pytest.mark.parametrize("restarted", [False, True])
def test_a_failure_clears_only_on_evidence(restarted):
    judge = Judge()
    failure = judge.assess(probe(card("a", remapped_rows=Remaps(0, 1, False, True))), ())
    assert failure == Health(GpuVerdict.FAILED, "RowRemapFailed", "GPU 0 (GPU-a, slot-a): a row remap failed")
    if restarted:
        judge = Judge(judge.known, judge.failures)
    assert judge.suspend("Maintenance", "paused") == failure
    for unproven in (NO_DRIVER, probe(card("a", errors={Query.REMAPS: "UNKNOWN"})), cards("")):
        assert judge.assess(unproven, ()) == failure
    assert set(verdicts(judge, *[probe(card("a", mig_enabled=True))] * 5)) == {"failed"}
    answered = card("a", remapped_rows=Remaps(0, 1, False, False), errors={Query.TEMPERATURE: "UNKNOWN"})
    assert verdicts(judge, *[probe(answered)] * 3) == ["failed", "failed", "healthy"]


def test_a_query_that_never_answers_does_not_keep_another_failure_after_a_reboot():
    judge = Judge(cards("a").gpus, [recorded("GPULost")])
    assert verdicts(judge, *[probe(card("a", errors={Query.SRAM: "UNKNOWN"}))] * 3)[-1] == "healthy"


@pytest.mark.parametrize(
    ("reason", "after"), [("GPULost", "FabricNotReady"), ("FabricFailed", "FabricFailed")]
)
def test_waiting_for_the_fabric_keeps_only_a_failure_of_the_fabric(reason, after):
    judge = Judge(cards("a").gpus, [recorded(reason)])
    waiting = probe(card("a", fabric=Fabric("in-progress", None, None, "", 0)))
    assert [judge.assess(waiting, ()).reason for _ in range(3)][-1] == after


WEDGED = probe(card("a", errors=dict.fromkeys([Query.ECC, Query.TEMPERATURE, Query.REMAPS], "UNKNOWN")))
SILENT = probe(card("a", errors={Query.UUID: "UNKNOWN", Query.MEMORY: "UNKNOWN"}))
INIT_UNKNOWN = Probe(errors={Query.INIT: "UNKNOWN"})
LOST = probe(card("a", errors={Query.ECC: "GPU_IS_LOST"}))
PENDING = probe(card("a", remapped_rows=Remaps(0, 1, True, False)))
BAD_ROUTE = probe(card("a", fabric=Fabric("completed", None, None, "", 0, route_unhealthy=True)))


def test_a_wedged_gpu_fails_at_the_second_probe_but_not_one_that_mostly_answers():
    assert verdicts(Judge(), WEDGED, WEDGED) == ["not-ready", "failed"]
    alive = {"recovery_action": 0, "sram_threshold_exceeded": False, "slowdown": []}
    fabric = Fabric("completed", None, None, "", 0)
    mostly = probe(card("a", errors=WEDGED.gpus[0].errors, fabric=fabric, **alive))
    assert verdicts(Judge(), mostly, mostly) == ["healthy"] * 2


@pytest.mark.parametrize(
    ("silent", "verdict"),
    [
        ([Query.TEMPERATURE, Query.SLOWDOWN], "failed"),
        ([Query.TEMPERATURE], "healthy"),
        ([Query.TEMPERATURE, Query.MINOR_NUMBER], "healthy"),
    ],
)
def test_a_card_that_supports_two_health_queries_is_wedged_when_both_are_silent(silent, verdict):
    seen = probe(card("a", errors=dict.fromkeys(silent, "UNKNOWN")))
    assert verdicts(Judge(), seen, seen)[-1] == verdict


@pytest.mark.parametrize("silence", [SILENT, INIT_UNKNOWN])
def test_silence_fails_after_10_minutes_in_which_the_driver_should_have_answered(silence):
    def at(*times, settled=True):
        return [judge.assess(silence, (), now=now, settled=settled).verdict for now in times]

    judge = Judge(cards("a").gpus)
    assert at(0, 5000, settled=False) + at(5001, 5600) == ["not-ready"] * 4
    judge.suspend("Maintenance", "paused")
    assert at(6000, 6599, 6600) == ["not-ready", "not-ready", "failed"]
    assert judge.health.reason == "NotAnswering"


@pytest.mark.parametrize(
    ("known", "silence", "trial"),
    [("", INIT_UNKNOWN, False), ("a", NO_DRIVER, False), ("a", INIT_UNKNOWN, True), ("a", SILENT, True)],
)
def test_silence_stays_unknown_from_a_driver_that_never_worked_or_is_unloaded_or_in_a_trial(
    known, silence, trial
):
    judge = Judge(cards(known).gpus, (), Severities(trial=trial))
    assert [judge.assess(silence, (), now=now).verdict for now in (0, 9999)] == ["not-ready"] * 2


def test_a_fabric_probe_that_does_not_end_names_fabric_manager_and_stalls_after_30_minutes():
    judge, waiting = Judge(), probe(card("a", fabric=Fabric("in-progress", None, None, "", 0)))
    found = [judge.assess(waiting, (), now=now) for now in (0, 1799, 1800)]
    assert all("Fabric Manager" in each.message for each in found)
    assert [(each.verdict, "for 30 minutes" in each.message) for each in found] == [
        ("not-ready", False),
        ("not-ready", False),
        ("not-ready", True),
    ]


def test_a_fault_that_comes_and_goes_stays_until_three_clean_probes():
    clean = cards("a")
    assert verdicts(Judge(), LOST, clean, clean, LOST, clean, clean, clean) == [*["failed"] * 6, "healthy"]


@pytest.mark.parametrize("restarted", [False, True])
def test_a_failed_remap_that_mig_hides_outlasts_another_failure_but_not_its_card(restarted):
    judge, lost = Judge(), card("a", errors={Query.ECC: "GPU_IS_LOST"})
    judge.assess(probe(lost, card("b", 1, remapped_rows=Remaps(0, 1, False, True))), ())
    if restarted:
        judge = Judge(judge.known, judge.failures)
    verdicts(judge, *[cards("ab")] * 5)
    assert judge.health.message == "GPU 1 (GPU-b, slot-b): a row remap failed"
    assert [gpu.uuid for gpu in judge.sound] == ["GPU-a"]
    assert verdicts(judge, *[cards("ax")] * 3)[-1] == "healthy"


def test_a_gpu_that_gave_only_its_index_when_it_failed_is_not_sound_until_that_has_cleared():
    judge, sound = Judge(), []
    judge.assess(probe(card("a"), Gpu(1, errors={Query.HANDLE: "GPU_IS_LOST"})), ())
    for _ in range(3):
        judge.assess(cards("ab"), ())
        sound.append([gpu.uuid for gpu in judge.sound])
    assert sound == [["GPU-a"], ["GPU-a"], ["GPU-a", "GPU-b"]]


def test_an_excluded_gpu_is_no_loss_and_takes_its_failure_with_it():
    judge, bus = Judge(), [BusGpu(f"slot-{letter}", "compute", False) for letter in "ab"]
    judge.assess(probe(card("a"), card("b", 1, remapped_rows=Remaps(0, 1, False, True))), bus)
    without = Probe(count=1, gpus=[card("a")], excluded=["slot-b"])
    assert verdicts(judge, *[without] * 3, bus=bus) == ["failed", "failed", "healthy"]


def in_fabric(health="unhealthy", **mask):
    return probe(card("a", fabric=Fabric("completed", None, health, "", 0, **mask)))


@pytest.mark.parametrize(
    ("seen", "seconds"),
    [
        (probe(card("a", recovery_action=3)), 600),
        (in_fabric(recovering=True), 600),
        (in_fabric(None, recovering=True, route_unhealthy=True), 600),
        (in_fabric(no_partition=True), 1800),
    ],
)
def test_a_state_that_passes_by_itself_fails_only_if_it_lasts_and_never_in_a_trial(seen, seconds):
    def at(judge, *times):
        return [judge.assess(seen, (), now=now).verdict for now in times]

    judge = Judge()
    assert at(judge, 0, seconds - 1) == ["not-ready"] * 2
    assert verdicts(judge, cards("a")) == ["healthy"]
    assert at(judge, 5000, 4999 + seconds, 5000 + seconds) == ["not-ready", "not-ready", "failed"]
    assert at(Judge(severities=Severities(trial=True)), 0, 9999) == ["healthy"] * 2


@pytest.mark.parametrize(("milder", "verdict"), [("GPULost", "failed"), ("RowRemapFailed", "healthy")])
def test_an_override_lifts_only_its_own_part_of_a_recorded_failure(milder, verdict):
    failures = [recorded("GPULost", card("a")), recorded("RowRemapFailed", card("b", 1))]
    judge = Judge(cards("ab").gpus, failures, Severities(dict([parse_override(f"{milder}=warning")])))
    assert verdicts(judge, *[cards("ab")] * 4)[-1] == verdict


def test_an_override_of_a_waiting_fabric_still_holds_once_it_has_stalled():
    judge = Judge(severities=Severities(dict([parse_override("FabricNotReady=failed")])))
    waiting = probe(card("a", fabric=Fabric("in-progress", None, None, "", 0)))
    assert {judge.assess(waiting, (), now=now).verdict for now in range(0, 3000, 300)} == {"failed"}


def test_a_hang_leaves_no_gpu_sound():
    judge = Judge()
    verdicts(judge, *[probe(card("a"), card("b", 1, errors={Query.ECC: "HUNG"}))] * 2)
    assert (judge.health.verdict, judge.sound) == ("failed", [])


@pytest.mark.parametrize(
    ("listed", "known", "mode", "model", "verdict"),
    [
        ("a", "", "graphics", "0x1cb3", "healthy"),
        ("a", "", "graphics", "0x26b9", "failed"),
        ("a", "", "compute", "0x1cb3", "failed"),
        ("a", "ab", "graphics", "0x1cb3", "failed"),
        ("", "", "graphics", "0x1cb3", "failed"),
    ],
)
def test_only_a_display_card_that_was_never_listed_beside_working_gpus_warns(
    listed, known, mode, model, verdict
):
    bus = [BusGpu("slot-a", "graphics", False, "0x26b9"), BusGpu("slot-b", mode, False, model)]
    assert verdicts(Judge(cards(known).gpus), cards(listed), cards(listed), bus=bus)[-1] == verdict


@pytest.mark.parametrize(
    ("seen", "overrides", "trial", "expected"),
    [
        (LOST, ["GPULost=warning"], False, ("healthy", "GPULost")),
        (LOST, ["GPULost=application"], False, ("healthy", "Healthy")),
        (PENDING, ["RowRemapPending=failed"], False, ("failed", "RowRemapPending")),
        (NO_DRIVER, ["DriverNotReady=application"], False, ("not-ready", "DriverNotReady")),
        (LOST, [], True, ("failed", "GPULost")),
        (WEDGED, ["GPUWedged=failed"], True, ("healthy", "GPUWedged")),
        (BAD_ROUTE, [], True, ("healthy", "FabricUnhealthy")),
        (PENDING, ["RowRemapPending=failed"], True, ("healthy", "RowRemapPending")),
    ],
)
def test_overrides_and_trials(seen, overrides, trial, expected):
    judge = Judge(severities=Severities(dict(map(parse_override, overrides)), trial))
    verdicts(judge, seen, seen)
    assert (judge.health.verdict, judge.health.reason) == expected


def test_an_override_lifts_a_recorded_failure_at_once():
    severities = Severities(dict([parse_override("GPULost=warning")]))
    assert verdicts(Judge((), [recorded("GPULost")], severities), LOST) == ["healthy"]


def test_every_reason_in_the_docs_can_be_overridden_but_those_of_a_held_probe():
    section = (
        (ROOT / "docs/how-it-works/gpu-health.md").read_text().split("## The signals")[1].split("\n## ")[0]
    )
    cells = (row.split("|")[-2] for row in section.splitlines() if row.startswith("|"))
    documented = {reason for cell in cells for reason in re.findall(r"`(\w+)`", cell)}
    held = {"Maintenance", "VGPUManagerNotReady", "Passthrough", "Confidential"}
    assert documented - held - {"Healthy"} == set(REASONS)


def test_rising_ecc_errors_warn_for_ten_probes():
    judge = Judge()
    counts = [5, 5, *[6] * 11, 0]
    found = [judge.assess(probe(card("a", ecc_uncorrected=count)), ()) for count in counts]
    assert [each.reason for each in found] == ["Healthy"] * 2 + ["ECCRising"] * 10 + ["Healthy"] * 2
    assert {each.verdict for each in found} == {"healthy"}


def test_a_failure_is_named_before_warnings_and_a_long_list_is_cut():
    lost = [Gpu(index, errors={Query.HANDLE: "GPU_IS_LOST"}) for index in range(1, 8)]
    message = Judge().assess(probe(card("a", remapped_rows=Remaps(0, 1, True, False)), *lost), ()).message
    assert message.startswith("GPU 1: lost") and message.endswith("; and 3 more")


@pytest.mark.parametrize(
    ("errors", "complete"),
    [
        ({}, True),
        ({Query.ECC: "UNKNOWN"}, True),
        ({Query.MEMORY: "UNKNOWN"}, False),
        ({Query.ECC: "HUNG"}, False),
    ],
)
def test_a_probe_is_complete_when_no_label_can_have_been_missed(errors, complete):
    assert is_complete(probe(card("a", errors=errors))) is complete


@given(st.permutations(["A100", "A100", "T4", "T4", "L4", "H100", "H100", "H100"]))
def test_a_mixed_node_always_gives_the_same_answer(names):
    sizes = {"A100": 40, "T4": 16, "L4": 24, "H100": 80}
    gpus = [
        Gpu(i, name=n, memory_bytes=sizes[n] * 2**30, mig_enabled=n == "H100") for i, n in enumerate(names)
    ]
    values = whole_gpu_values(probe(*gpus))
    assert (values["product"], values["count"], values["memory"]) == ("A100", 2, 40960)


@pytest.mark.parametrize(
    ("capability", "family"),
    [
        ((3, 7), "kepler"), ((6, 1), "pascal"), ((7, 0), "volta"), ((7, 5), "turing"), ((8, 6), "ampere"),
        ((8, 9), "ada-lovelace"), ((10, 0), "blackwell"), ((11, 0), "undefined"), ((12, 1), "blackwell"),
        ((13, 0), "rubin"),
    ],
)  # fmt: skip
def test_families(capability, family):
    assert whole_gpu_values(probe(card("a", compute_capability=capability)))["family"] == family


@given(
    st.text(st.sampled_from("aZ9 -_.(é\n/"), max_size=120), st.sampled_from(["", "-MIG-1c.3g.40gb.me.all"])
)
def test_any_name_gives_a_valid_label_that_keeps_its_suffix(name, suffix):
    value = label_value(name, suffix)
    assert is_valid_value(value) and value.endswith(suffix[1:])


@pytest.mark.parametrize(
    ("slices", "instance_mib", "gpu_mib", "name"),
    [
        (1, 4864, 40960, "1g.5gb"), (3, 19968, 40960, "3g.20gb"), (7, 80384, 81920, "7g.80gb"),
        (1, 5952, 24576, "1g.6gb"), (1, 16384, 143771, "1g.18gb"), (3, 71424, 143771, "3g.71gb"),
    ],
)  # fmt: skip
def test_profile_names(slices, instance_mib, gpu_mib, name):
    assert profile_name(slices, slices, instance_mib, gpu_mib * 2**20, "") == name


def pci_device(sysfs, address, kind="0x030200", vendor="0x10de", **links):
    device = sysfs / "bus/pci/devices" / address
    device.mkdir(parents=True, exist_ok=True)
    (device / "vendor").write_text(vendor + "\n")
    (device / "class").write_text(kind + "\n")
    for name, target in links.items():
        (device / name).symlink_to(target)
    return device


def test_the_bus_holds_physical_nvidia_gpus_only(tmp_path):
    pci_device(tmp_path, "1-unbound")
    pci_device(tmp_path, "2-display", "0x030000", driver="../nvidia")
    pci_device(tmp_path, "3-grace", driver="../nvgrace_gpu_vfio_pci")
    (pci_device(tmp_path, "4-about-to-be-bound") / "driver_override").write_text("vfio-pci\n")
    pci_device(tmp_path, "5-xen", driver="../pciback")
    pci_device(tmp_path, "console", "0x030000", driver="../nouveau")
    pci_device(tmp_path, "nvswitch", "0x068000")
    pci_device(tmp_path, "audio", "0x040300")
    pci_device(tmp_path, "bmc", "0x030000", vendor="0x1a03")
    pci_device(tmp_path, "virtual-function", physfn="../2-display")
    assert bus_gpus(tmp_path) == [
        BusGpu("1-unbound", "compute", False),
        BusGpu("2-display", "graphics", False),
        BusGpu("3-grace", "compute", True),
        BusGpu("4-about-to-be-bound", "compute", True),
        BusGpu("5-xen", "compute", True),
    ]


def test_the_config_space_of_a_gpu_that_fell_off_the_bus_is_no_vgpu(tmp_path):
    (pci_device(tmp_path, "gone") / "config").write_bytes(b"\xff" * 256)
    assert vgpu_guest(tmp_path).present is False
