"""Xid errors: the faults that NVIDIA's driver reports in the kernel log."""
