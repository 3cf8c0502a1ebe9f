# The one value that the chart needs. No kubelet runs beside the local control plane, so nothing pulls it.
image:
  repository: gpuwarden
