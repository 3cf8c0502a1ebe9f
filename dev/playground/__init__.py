"""The tutorial's practice cluster: `make playground`.

Kubernetes' control plane and gpuwarden's programs are real. Kubelets, GPUs, NVIDIA's programs and the engine
that reboots a node are stand-ins.
"""
