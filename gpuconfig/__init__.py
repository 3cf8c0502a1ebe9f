"""What gpuwarden and NVIDIA's components are configured to do. The webhook and the fleet both build on it."""
