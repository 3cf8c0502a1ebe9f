apiVersion: v2
name: gpuwarden
description: Keeps NVIDIA GPU nodes consistent beside the GPU Operator
type: application
# Both are written by `make generate`, from pyproject.toml.
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
