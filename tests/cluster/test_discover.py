"""The real command and the real pynvml, over the stand-in library."""

import json
import os
import subprocess
import threading
import time

import psutil
import pytest

from dev.nvml import (
    CRASH,
    GPU_IS_LOST,
    HANG,
    NOT_SUPPORTED,
    RESET_REQUIRED,
    Error,
    Fabric,
    Mig,
    StandIn,
    h100s,
)
from dev.processes import wait_until
from dev.tools import ROOT, own_command
from nodeagent.gpus.health import Judge
from nodeagent.gpus.probe import Prober
from nodeagent.gpus.sysfs import bus_gpus

DRIVER_570 = {"fabric_v3": Error(25)}
DRIVER_535 = {**DRIVER_570, "fabric_v2": Error(13)}


@pytest.fixture
def nvml(tmp_path):
    return StandIn(tmp_path / "driver")


def discover(*flags, **env):
    command = [own_command("gpuwarden-agent"), "discover", f"--kmsg={os.devnull}", *flags]
    return subprocess.run(command, capture_output=True, text=True, env={**os.environ, **env})


def report(nvml, *flags):
    done = discover(*nvml.flags, "-o", "json", *flags)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def wait_for_reasons(nvml, reasons):
    """Under a short deadline. A busy machine can make any call look hung, and then it tries again."""

    def seen():
        done = discover(*nvml.flags, "-o", "json", "--nvml-timeout=0.5")
        found = json.loads(done.stdout)["gpus"] if done.stdout else []
        return [gpu["health"]["reason"] for gpu in found] == reasons and found

    return wait_until(seen, f"the reasons {reasons}")


def judged(nvml):
    return Judge().assess(Prober([str(nvml.root)], 60).probe(), bus_gpus(nvml.sysfs))


def test_json_has_every_field(nvml):
    nvml.write(
        h100s(1, mig=1, instances=[Mig()], ecc=(7, 2), remaps=(3, 1, 0, 0), memory=(85520809984, 1024))
    )
    assert report(nvml) == {
        "version": 1,
        "driverVersion": "580.95.05",
        "cudaVersion": "13.0",
        "health": {"verdict": "healthy", "reason": "Healthy", "message": "1 GPU is healthy"},
        "gpus": [
            {
                "index": 0,
                "uuid": "GPU-5a7d0000-0000-4000-8000-000000000000",
                "name": "NVIDIA H100 80GB HBM3",
                "pciAddress": "0000:10:00.0",
                "memoryBytes": 85520809984,
                "memoryUsedBytes": 1024,
                "computeCapability": "9.0",
                "migEnabled": True,
                "migInstances": [
                    {
                        "uuid": "MIG-5a7d0000-0000-4000-8000-000000000101",
                        "profile": "1g.10gb",
                        "memoryMib": 9984,
                        "multiprocessors": 16,
                        "gpuSlices": 1,
                        "computeSlices": 1,
                        "engines": {"copy": 1, "decoder": 1, "encoder": 0, "jpeg": 1, "ofa": 0},
                    }
                ],
                "fabric": {
                    "state": "completed",
                    "error": None,
                    "health": "healthy",
                    "clusterUuid": "7b1f5c0e-3d52-4a86-9e41-c2a90d6f8b37",
                    "cliqueId": 1,
                    "routeUnhealthy": False,
                    "bandwidthDegraded": False,
                    "recovering": False,
                    "noPartition": False,
                    "misconfigured": False,
                },
                "recoveryAction": 0,
                "remappedRows": {"correctable": 3, "uncorrectable": 1, "pending": False, "failed": False},
                "sramThresholdExceeded": False,
                "eccCorrected": 7,
                "eccUncorrected": 2,
                "temperatureCelsius": 35,
                "errors": {},
                "minorNumber": 0,
                "retiredPages": None,
                "slowdown": [],
                "serial": "1650000000000",
                "partNumber": "692-2G520-0200-000",
                "vbios": "96.00.74.00.01",
                "nvlinks": {"up": list(range(18)), "down": []},
                "health": {"verdict": "healthy", "reason": "Healthy", "message": ""},
            }
        ],
    }
    assert nvml.sessions("close") == nvml.sessions("open") != []


def test_the_table_in_the_docs_is_what_it_prints(nvml):
    gpus = h100s(2)
    gpus[1].handle = GPU_IS_LOST
    nvml.write(gpus)
    done = discover(*nvml.flags)
    assert done.returncode == 0
    assert (
        f"$ gpuwarden-agent discover\n{done.stdout}```" in (ROOT / "docs/how-it-works/agent.md").read_text()
    )


def test_the_table_counts_instances_and_a_name_cannot_drive_the_terminal(nvml):
    nvml.write(h100s(1, name="[red]\x1b[2JGPU", mig=1, instances=[Mig(), Mig(), Mig(3, 3, 40192, profile=2)]))
    output = discover(*nvml.flags).stdout
    assert r"[red]\x1b[2JGPU" in output
    assert "on: 2 x 1g.10gb, 1 x 3g.40gb" in output


@pytest.mark.parametrize(
    ("answers", "verdict", "reason", "text"),
    [
        ({"handle": GPU_IS_LOST}, "failed", "GPULost", "GPU_IS_LOST"),
        ({"temperature": GPU_IS_LOST}, "failed", "GPULost", "GPU_IS_LOST"),
        ({"recovery": GPU_IS_LOST}, "failed", "GPULost", "GPU_IS_LOST"),
        ({"serial": GPU_IS_LOST}, "failed", "GPULost", "GPU_IS_LOST"),
        ({"memory": RESET_REQUIRED}, "failed", "ResetRequired", "RESET_REQUIRED"),
        ({"recovery": 1}, "failed", "RecoveryActionRequired", "a GPU reset"),
        ({"recovery": 2}, "failed", "RecoveryActionRequired", "a node reboot"),
        ({"recovery": 3}, "not-ready", "RecoveryActionRequired", "peer-to-peer"),
        ({"recovery": 4}, "failed", "RecoveryActionRequired", "a drain and a GPU reset"),
        ({"recovery": 99}, "failed", "RecoveryActionRequired", "recovery action 99"),
        ({"remaps": (0, 1, 1, 1)}, "failed", "RowRemapFailed", "row remap failed"),
        ({"sram_exceeded": 1}, "failed", "SRAMThresholdExceeded", "SRAM"),
        ({"fabric": Fabric(status=10)}, "failed", "FabricFailed", "TIMEOUT"),
        ({"fabric": Fabric(status=10), "fabric_v3": Error(25)}, "failed", "FabricFailed", "TIMEOUT"),
        ({"fabric": Fabric(summary=2)}, "failed", "FabricUnhealthy", "unhealthy"),
        ({"fabric": Fabric(summary=2, mask=0b10100110)}, "not-ready", "FabricUnhealthy", "recovering"),
        ({"fabric": Fabric(summary=2, mask=0x21AA)}, "not-ready", "FabricUnhealthy", "no partition"),
        ({"fabric": Fabric(summary=2, mask=0x11AA)}, "failed", "FabricUnhealthy", "unhealthy"),
        ({"fabric": Fabric(summary=2, mask=0x25AA)}, "failed", "FabricUnhealthy", "unhealthy"),
        ({"fabric": Fabric(summary=2, mask=0x049A)}, "failed", "FabricUnhealthy", "unhealthy"),
        ({"fabric": Fabric(status=10), **DRIVER_535}, "failed", "FabricFailed", "TIMEOUT"),
        ({"fabric": Fabric(mask=0b10011010), **DRIVER_570}, "failed", "FabricUnhealthy", "route"),
        ({"fabric": Fabric(mask=0b10101001), **DRIVER_570}, "healthy", "NVLinkDegraded", "bandwidth"),
        ({"fabric": Fabric(status=3)}, "healthy", "NVLinkDegraded", "other GPUs"),
        ({"recovery": 5}, "healthy", "IMEXRecoveryRequired", "IMEX"),
        ({"remaps": NOT_SUPPORTED, "retired": (1, 0, 1)}, "healthy", "PagesRetired", "next reset"),
        ({"remaps": NOT_SUPPORTED, "retired": (0, 50, 10)}, "healthy", "PagesRetired", "60 memory pages"),
        ({"clocks": 0x08}, "healthy", "HardwareSlowdown", "power"),
        ({"clocks": 0x48}, "healthy", "ThermalSlowdown", "cooling"),
        (
            dict.fromkeys(["ecc", "temperature", "remaps", "fabric"], Error(10)),
            "not-ready",
            "GPUWedged",
            "reset",
        ),
        ({"fabric": Fabric(state=1)}, "not-ready", "FabricNotReady", "not started"),
        ({"fabric": Fabric(state=2)}, "not-ready", "FabricNotReady", "in progress"),
        ({"handle": Error(999)}, "not-ready", "GPUMissing", "UNKNOWN"),
        ({"handle": Error(4)}, "not-ready", "NoPermission", "NO_PERMISSION"),
        ({"uuid": Error(999), "memory": Error(999)}, "not-ready", "NotAnswering", "UNKNOWN"),
        (
            {"mig": 1, "instances": [Mig(profile=RESET_REQUIRED), Mig(profile=Error(999))]},
            "failed",
            "ResetRequired",
            "RESET_REQUIRED",
        ),
        ({"remaps": (0, 1, 1, 0)}, "healthy", "RowRemapPending", "pending"),
        ({"fabric": Fabric(summary=3)}, "healthy", "FabricLimited", "limited capacity"),
        ({"temperature": Error(1234)}, "healthy", "QueryFailed", "temperature (ERROR_1234)"),
        ({"name": "\udcff"}, "healthy", "QueryFailed", "name (NOT_TEXT)"),
    ],
)
def test_each_signal_names_its_gpu(nvml, answers, verdict, reason, text):
    gpus = h100s(3)
    vars(gpus[1]).update(answers)
    nvml.write(gpus)
    health = judged(nvml)
    assert (health.verdict, health.reason) == (verdict, reason)
    assert health.message.removeprefix("warning: ").startswith("GPU 1")
    assert text in health.message


@pytest.mark.parametrize(
    "answers",
    [
        {"ecc": (900, 12), "remaps": (40, 3, 0, 0)},
        {"recovery": Error(2)},
        {"serial": Error(999), "part_number": Error(14), "vbios": "\udcff"},
        {"fabric": Fabric(status=3)},
        {"remaps": NOT_SUPPORTED, "retired": (0, 3, 1), "clocks": 0x05},
        DRIVER_570,
        DRIVER_535,
        {"fabric": Fabric(state=0, status=3)},
    ],
)
def test_old_counts_and_old_drivers_are_healthy(nvml, answers):
    nvml.write(h100s(2, **answers))
    assert judged(nvml).message == "2 GPUs are healthy"


@pytest.mark.parametrize(
    ("code", "reason"),
    [(4, "NoPermission"), (17, "NoPermission"), (9, "DriverNotReady"), (18, "DriverNotReady")],
)
def test_a_gpu_that_is_closed_to_us_never_fails(nvml, code, reason):
    nvml.write(h100s(1, handle=Error(code)))
    probe, judge = Prober([str(nvml.root)], 60).probe(), Judge()
    *_, health = (judge.assess(probe, bus_gpus(nvml.sysfs)) for _ in range(3))
    assert (health.verdict, health.reason) == ("not-ready", reason)


def test_mig_instances_that_only_root_may_read_are_no_fault_and_no_invalid_layout(nvml):
    nvml.write(h100s(1, mig=1, memory=Error(4), instances=[Mig(profile=Error(4))]))
    assert judged(nvml).verdict == "healthy"
    done = discover(*nvml.flags, "-o", "labels", "--mig-strategy=single")
    assert "nvidia.com/gpu.product=NVIDIA-H100-80GB-HBM3\n" in done.stdout
    assert "incomplete" in done.stderr and "NO_PERMISSION" in done.stderr


@pytest.mark.parametrize("answer", [NOT_SUPPORTED, Error(13)])
def test_an_unsupported_query_is_unknown_and_no_fault(nvml, answer):
    queries = (
        "memory",
        "capability",
        "temperature",
        "ecc",
        "remaps",
        "sram_exceeded",
        "recovery",
        "fabric",
        "mig",
        "minor",
        "clocks",
        "serial",
        "part_number",
        "vbios",
        "nvlinks",
    )
    nvml.write(h100s(1, **dict.fromkeys(queries, answer)))
    (gpu,) = report(nvml)["gpus"]
    known = {key for key, value in gpu.items() if value not in (None, [], {})}
    assert known == {"index", "uuid", "name", "pciAddress", "health"}
    assert gpu["health"]["reason"] == "Healthy"
    assert discover(*nvml.flags).stdout.splitlines()[3].split()[-5:] == [*["unknown"] * 4, "healthy"]


@pytest.mark.parametrize(("answer", "reason"), [(HANG, "NVMLHung"), (CRASH, "NVMLCrashed")])
def test_a_hang_or_crash_costs_one_gpu(nvml, answer, reason):
    gpus = h100s(3)
    gpus[1].memory = answer
    nvml.write(gpus)
    found = wait_for_reasons(nvml, ["Healthy", reason, "Healthy"])
    assert (found[1]["pciAddress"], found[1]["memoryBytes"]) == ("0000:11:00.0", None)
    assert not any(map(psutil.pid_exists, nvml.sessions()))


def test_a_driver_that_hangs_everywhere_is_given_two_deadlines(nvml):
    nvml.write(h100s(4, handle=HANG))
    assert wait_for_reasons(nvml, ["NVMLHung", "NVMLHung", "NotProbed", "NotProbed"])


def test_a_slow_probe_is_not_a_hang(nvml):
    nvml.write(h100s(1, mig=1, instances=[Mig()] * 7), delay=0.01)
    started = time.monotonic()
    wait_for_reasons(nvml, ["Healthy"])
    assert time.monotonic() - started > 0.5, "the probe must outlast the deadline to show anything"


def test_starting_gpus_without_persistence_mode_may_outlast_the_deadline_but_not_for_ever(nvml):
    nvml.write(h100s(1), attach=1)
    wait_for_reasons(nvml, ["Healthy"])
    nvml.write(h100s(1), init=HANG)
    hung = "initialisation call did not return"
    wait_until(lambda: hung in discover(*nvml.flags, "--nvml-timeout=0.2").stderr, "the deadline")


@pytest.mark.parametrize("aborted", [False, True])
def test_no_child_is_stacked_on_one_that_resists_sigkill(nvml, monkeypatch, aborted):
    nvml.write(h100s(2, memory=HANG), init=HANG if aborted else 0)
    prober, judge, abort = Prober([str(nvml.root)], 1), Judge(), threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(subprocess.Popen, "kill", lambda _: None)  # As the kernel treats a process in state D.
        patch.setattr("nodeagent.gpus.probe._REAP_SECONDS", 0.01)
        if aborted:
            threading.Thread(target=lambda: (wait_until(nvml.sessions, "a session"), abort.set())).start()
        try:
            prober.probe(abort)
            nvml.write(h100s(2))
            verdicts = [judge.assess(prober.probe(), []).verdict for _ in range(2)]
            assert (verdicts, len(nvml.sessions())) == (["not-ready", "failed"], 1)
        finally:
            for pid in nvml.sessions():
                os.kill(pid, 9)
    wait_until(lambda: judge.assess(prober.probe(), []).verdict == "healthy", "probes to go on")


def test_a_gpu_on_the_bus_that_nvml_lacks_gets_a_row_unless_it_is_for_passthrough(nvml):
    gpus = h100s(4)
    nvml.write(gpus[:2], bus=gpus[:3], passthrough=gpus[3:])
    rows = [(gpu["index"], gpu["pciAddress"], gpu["health"]["reason"]) for gpu in report(nvml)["gpus"]]
    assert rows[1:] == [(1, "0000:11:00.0", "Healthy"), (None, "0000:12:00.0", "GPUMissing")]


@pytest.mark.parametrize(
    ("system", "verdict", "line"),
    [
        ({"init": Error(9)}, "not-ready", "the NVIDIA driver is not loaded (DRIVER_NOT_LOADED)"),
        (
            {"init": Error(18)},
            "not-ready",
            "the NVIDIA driver and libnvidia-ml.so.1 are of different versions",
        ),
        ({"init": CRASH}, "not-ready", "NVML crashed in its initialisation call (Segmentation fault"),
        ({"count": Error(999)}, "not-ready", "NVML's GPU count failed (UNKNOWN)"),
        ({"init": GPU_IS_LOST}, "failed", "lost from the bus (GPU_IS_LOST)"),
    ],
)
def test_without_a_working_driver_there_is_one_line(nvml, system, verdict, line):
    nvml.write(h100s(2), **system)
    done = discover(*nvml.flags, "-o", "labels")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert line in done.stderr
    assert judged(nvml).verdict == verdict


def test_without_the_library_it_says_where_it_looked(tmp_path):
    done = discover("--driver-root", tmp_path / "a", "--driver-root", tmp_path / "b", "--sysfs", tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == f"Error: no usable libnvidia-ml.so.1 under {tmp_path}/a, {tmp_path}/b\n"


def test_it_finds_the_library_on_the_loaders_path(nvml):
    nvml.write(h100s(1), driver="1.2.3")
    done = discover("--sysfs", nvml.sysfs, LD_LIBRARY_PATH=str(nvml.library.parent))
    assert done.stdout.startswith("Driver 1.2.3, CUDA 13.0")


def test_it_passes_a_broken_library_and_follows_absolute_links_inside_a_root(nvml, tmp_path):
    nvml.write(h100s(1))
    broken = tmp_path / "broken"
    broken.mkdir()
    (broken / "libnvidia-ml.so.1").write_text("half-written")
    assert "file too short" in discover("--driver-root", broken).stderr

    nvml.library.parent.rename(nvml.root / "opt")
    (nvml.root / "usr/lib").mkdir()
    (nvml.root / "alternative").symlink_to("/opt/libnvidia-ml.so.1")
    (nvml.root / "usr/lib/libnvidia-ml.so.1").symlink_to("/alternative")
    assert "1 GPU is healthy" in discover("--driver-root", broken, *nvml.flags).stdout


@pytest.mark.parametrize(
    "folder",
    [
        "usr/lib/nvidia/tesla",
        "usr/local/glibc/lib",
        "usr/local/glibc/usr/lib",
        "usr/lib/wsl/lib",
        "opt/[x]/lib64",
    ],
)
def test_it_finds_the_library_on_other_systems_and_where_the_operator_found_it(nvml, tmp_path, folder):
    nvml.write(h100s(1))
    (nvml.root / folder).parent.mkdir(parents=True, exist_ok=True)
    nvml.library.parent.rename(nvml.root / folder)
    (tmp_path / "driver-ready").write_bytes(b"IS_HOST_DRIVER=false\r\nNVIDIA_DRIVER_ROOT=/opt/[x]\r\n")
    assert report(nvml, f"--validations-dir={tmp_path}")["health"]["reason"] == "Healthy"


def test_used_memory_leaves_out_what_the_driver_reserves(nvml):
    gpus = h100s(2, memory=(2**36, 1024), reserved=2**29)
    gpus[1].reserved = Error(13)
    nvml.write(gpus)
    assert [(gpu["memoryBytes"], gpu["memoryUsedBytes"]) for gpu in report(nvml)["gpus"]] == [
        (2**36, 1024)
    ] * 2


def test_it_reads_the_kernel_log_under_the_same_overrides_as_the_agent(nvml):
    nvml.write(gpus := h100s(2))
    nvml.xid(gpus[0], 13)
    nvml.xid(gpus[1], 79)
    nvml.kmsg.write_text(nvml.kmsg.read_text().rstrip())

    def verdicts(*flags):
        found = report(nvml, *flags)
        return [each["health"]["verdict"] for each in (found, *found["gpus"])]

    assert verdicts() == ["failed", "healthy", "failed"]
    assert verdicts("--trial") == verdicts("--severity=XidError=warning") == ["healthy"] * 3


def test_an_xid_in_saved_output_fails_however_old_and_whichever_card_it_was_of(nvml, tmp_path):
    nvml.write(h100s(2))
    (tmp_path / "dmesg").write_text(
        "[    0.000000] Linux version 6.8.0\n"
        "[    9.100000] NVRM: GPU at PCI:0000:11:00: GPU-00000000-0000-4000-8000-000000000009\n"
        "[    9.200000] NVRM: Xid (PCI:0000:11:00): 79, GPU has fallen off the bus.\n"
    )
    found = report(nvml, f"--kmsg={tmp_path / 'dmesg'}")
    assert [each["health"]["verdict"] for each in (found, *found["gpus"])] == ["failed", "healthy", "failed"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("notes", "no line of a kernel log"), ("absent", "No such file"), ("", "Is a directory")],
)
def test_a_file_that_it_cannot_understand_gets_no_verdict(nvml, tmp_path, name, cause):
    nvml.write(h100s(2))
    (tmp_path / "notes").write_text("GPU 1 had an Xid 79\n")
    done = discover(*nvml.flags, f"--kmsg={tmp_path / name}")
    assert (done.returncode, done.stdout, done.stderr.count("\n"), cause in done.stderr) == (2, "", 1, True)


@pytest.mark.parametrize("safe_by", ["persistence", "validator"])
def test_it_opens_no_session_in_a_confidential_vm_until_that_is_safe(nvml, tmp_path, safe_by):
    nvml.write(h100s(2))
    (nvml.sysfs / "class/misc/sev-guest").mkdir(parents=True)
    (nvml.sysfs / "bus/pci/drivers/nvidia/0000:10:00.0/msi_irqs").mkdir()
    done = discover(*nvml.flags, f"--validations-dir={tmp_path}")
    assert (done.returncode, "nvidia-persistenced" in done.stderr, nvml.sessions()) == (1, True, [])
    if safe_by == "validator":
        (tmp_path / "driver-ready").touch()
    else:
        nvml.write(h100s(2), persistent=True)
    assert report(nvml, f"--validations-dir={tmp_path}")["health"]["reason"] == "Healthy"


@pytest.mark.parametrize(
    ("value", "cause"),
    [("xid-79", "must end in"), ("xid-79=fatal", "must end in"), ("Lost=failed", "GPULost")],
)
def test_a_bad_severity_is_refused(value, cause):
    done = discover("--severity", value)
    assert done.returncode == 2 and cause in done.stderr


@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf", "30s"])
def test_a_bad_time_is_refused(value):
    done = discover(f"--nvml-timeout={value}")
    assert done.returncode == 2
    assert "--nvml-timeout" in done.stderr and "Traceback" not in done.stderr


def test_one_module_imports_pynvml():
    files = [path for package in ("nodeagent", "webhook") for path in (ROOT / package).rglob("*.py")]
    assert [path.name for path in files if "import pynvml" in path.read_text()] == ["nvml.py"]
