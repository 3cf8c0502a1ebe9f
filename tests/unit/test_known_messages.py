import re
import tomllib
from pathlib import Path

import pytest

from gpuwarden.evidence.known_messages import KnownCause, cause_of, entries
from gpuwarden.evidence.log_lines import line_that_matters
from gpuwarden.evidence.masking import masked

SAMPLES = tomllib.loads(Path(__file__).with_name("known_message_samples.toml").read_text())

HEALTHY = r"""
WARNING: You specified the '--no-kernel-modules' command line option, nvidia-installer will not install any
WARNING: Unable to determine the path to install the libglvnd EGL vendor library config files.
WARNING: The nvidia-drm module will not be installed. As a result, DRM-KMS will not function
warning: the compiler differs from the one used to build the kernel
/usr/src/nvidia-550.90.07/kernel/nvidia/nv-dma.c:986: warning: "IMPORT_SGT_STUBS_NEEDED" redefined
/usr/src/nvidia-550.90.07/kernel/nvidia/nv-mmap.c:313:5: warning: conflicting types for 'nv_encode_caching'
Skipping BTF generation for /usr/src/nvidia-550.90.07/kernel/nvidia.ko due to unavailability of vmlinux
nvidia: module verification failed: signature and/or required key missing - tainting kernel
Error: Failed to download metadata for repo 'rhel-9-for-x86_64-baseos-eus-rpms': Cannot download repomd.xml
Resolving Linux kernel version...
Unloading NVIDIA driver kernel modules...
No Mellanox devices were found...
Done, now waiting for signal
Unloading nouveau driver
Unbinding vfio-pci driver from all devices
Waiting for nvidia-dcgm to shutdown
Waiting for MOFED to be installed...
waiting for mellanox ofed and nvidia drivers to be installed
waiting for nvidia container stack to be setup
stat: cannot statx '/run/nvidia/validations/.driver-ctr-ready': No such file or directory
chroot: failed to run command 'nvidia-smi': No such file or directory
command failed, retrying after 5 seconds
level=warning msg="failed to validate the driver, retrying after 5 seconds\n"
level=info msg="GPU resources are not yet discovered by the node, retry: 1"
level=info msg="pod nvidia-cuda-validator-r6nsb is curently in Pending phase"
level=info msg="Skipping library candidate '/usr/lib64/libnvidia-ml.so.1': no such file or directory"
level=warning msg="Could not locate nvidia-persistenced/socket: pattern nvidia-persistenced/socket not found"
level=warning msg="Error signaling containerd, attempt 1/6: unable to dial: dial unix /a.sock: refused"
level=fatal msg="Assertion failure: selected configuration not currently applied"
level=error msg="Error creating GPU instance for '3g.40gb': Insufficient Resources"
Not collecting DCP metrics: This request is serviced by a module of DCGM that is not currently loaded
Detected non-Tegra platform: /sys/devices/soc0/family file not found
Detected NVML platform: found NVML library
Skipping event: XidCriticalError: Xid=31 on Device=GPU-1
Startup probe failed: NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.
Startup probe failed: NVIDIA kernel module not loaded
Warning: would violate PodSecurity "restricted:latest": privileged
admission webhook "nodes.gpuwarden.dev" denied the request: the write is stale
Operation cannot be fulfilled on nodes "gpu-1": the object has been modified
MountVolume.SetUp failed for volume "config" : failed to sync configmap cache: timed out waiting
Successfully pulled image "registry.example.com/nvidia/driver:550-ubuntu22.04" in 9s
Back-off pulling image "registry.example.com/nvidia/driver:550-ubuntu22.04"
back-off 5m0s restarting failed container
"""


def id_of(*texts):
    known = cause_of(*texts)
    return known and known.id


def test_every_entry_has_a_sample():
    assert list(SAMPLES) == [entry.known.id for entry in entries()]


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_names_its_cause_as_it_is_and_as_it_is_shown(name):
    assert id_of(SAMPLES[name]) == name
    assert id_of(masked(line_that_matters(f"{HEALTHY}{SAMPLES[name]}\nShutting Down\n"))) == name


def test_no_message_is_hidden_by_an_entry_above_it():
    hidden = {
        message: found
        for entry in entries()
        for message in entry.messages
        if (found := id_of(message.replace("*", "x") + "x")) != entry.known.id
    }
    assert hidden == {}


def test_what_a_healthy_container_prints_names_no_cause():
    assert {line: id_of(line) for line in HEALTHY.splitlines() if id_of(line)} == {}
    assert (cause_of(HEALTHY), cause_of(), cause_of("")) == (None, None, None)


def test_a_cause_is_whole():
    assert cause_of("Failed to initialize NVML: Driver/library version mismatch") == KnownCause(
        id="driver-library-mismatch",
        component="driver",
        cause="the driver and its library differ in version",
        cure="Drain and reboot the node. Keep unattended upgrades away from the driver's packages.",
        source="NVIDIA/cloud-native-docs:gpu-operator/troubleshooting.rst",
    )


@pytest.mark.parametrize(
    ("cause", "symptom"),
    [
        ("module-unsigned", "module-does-not-load"),
        ("other-driver-holds-gpu", "module-finds-no-device"),
        ("package-repository-unreachable", "kernel-headers-missing"),
        ("driver-does-not-compile", "driver-build-fails"),
        ("compiler-too-old", "driver-does-not-compile"),
        ("fabric-manager-version", "fabric-not-ready"),
        ("fabric-manager-version", "driver-in-use"),
        ("containerd-socket-wrong", "runtime-handler-missing"),
        ("driver-image-missing", "runtime-handler-missing"),
        ("driver-not-injected", "plugin-finds-no-gpu"),
        ("mig-gpu-in-use", "mig-layout-does-not-fit"),
        ("dra-driver-root-wrong", "dra-finds-no-driver"),
        ("api-server-unreachable", "leader-election-lost"),
    ],
)
def test_a_cause_beats_its_symptom_in_either_order(cause, symptom):
    texts = SAMPLES[cause], SAMPLES[symptom]
    assert (id_of(*texts), id_of(*reversed(texts)), id_of("\n".join(texts))) == (cause, cause, cause)


def test_a_message_is_not_pieced_together_from_several_lines():
    assert id_of("Failed to pull image a", "file not found") is None
    assert id_of("Failed to pull image a\nfile not found") is None


def test_quoting_capitals_and_spacing_do_not_count():
    assert id_of(r"NO RUNTIME  for \\\"nvidia-cdi\\\" is" + "\tconfigured") == "runtime-handler-missing"


def test_every_entry_reads_as_its_place_needs():
    for known in (entry.known for entry in entries()):
        assert re.fullmatch(r"(?:[a-z]|CUDA|DCGM|GFD|NFD|Fabric|Pod).{10,120}[^.]", known.cause), known.id
        assert re.fullmatch(r"[A-Z].*\.", known.cure) and known.cure.count(". ") <= 1, known.id
        assert re.fullmatch(r"[\w-]+/[\w.-]+(?:#\d+|:[\w./-]+)", known.source), known.id
    assert len({entry.known.cause for entry in entries()}) == len(entries())


def test_a_long_text_of_near_misses_ends():
    assert cause_of("pull image nvidia .c: make [ https:// " * 30_000, "pull\n" * 100_000) is None
