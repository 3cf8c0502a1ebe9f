"""Each kind of Kubernetes object, cut down to what gpuwarden reads. No I/O."""
