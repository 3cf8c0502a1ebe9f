"""What the fleet's commands read of a cluster, saved to a file and read back."""
