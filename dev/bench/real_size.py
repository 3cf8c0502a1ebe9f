"""A GPU node of the size that real ones have."""

import hashlib

from dev.races.writers import CONTAINER
from kubeio.objects import Json


def real_size_labels(count: int = 130) -> dict[str, str]:
    labels = dict.fromkeys(CONTAINER, "true") | {
        "nvidia.com/gpu.present": "true",
        "nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3",
        "nvidia.com/mig.capable": "true",
        "nvidia.com/mig.config": "all-disabled",
        "nvidia.com/mig.strategy": "mixed",
    }
    # As on real nodes, about a third are NVIDIA's and the rest NFD's.
    for number in range(count - len(labels)):
        prefix = "nvidia.com/feature" if number % 4 == 0 else "feature.node.kubernetes.io/cpu-cpuid"
        labels[f"{prefix}.F{number:03}"] = "true"
    return labels


def real_size_node(name: str, label_count: int = 130) -> Json:
    def image(number: int) -> Json:
        repository = f"registry.example/team-{number}/service"
        digest = hashlib.sha256(repository.encode()).hexdigest()
        return {"names": [f"{repository}@sha256:{digest}", f"{repository}:v1.{number}"], "sizeBytes": 10**8}

    labels = real_size_labels(label_count)
    resources = {"cpu": "192", "memory": "2113294332Ki", "nvidia.com/gpu": "8", "pods": "110"}
    conditions = [
        {
            "type": kind,
            "status": "False",
            "reason": f"KubeletHasNo{kind}",
            "message": f"kubelet has no {kind}",
        }
        for kind in ("MemoryPressure", "DiskPressure", "PIDPressure")
    ]
    published = ",".join(key.removeprefix("feature.node.kubernetes.io/") for key in labels)
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {
            "name": name,
            "labels": labels,
            "annotations": {"nfd.node.kubernetes.io/feature-labels": published},
        },
        "status": {
            "capacity": resources,
            "allocatable": resources,
            "conditions": [*conditions, {"type": "Ready", "status": "True", "reason": "KubeletReady"}],
            "images": [image(number) for number in range(50)],
        },
    }
