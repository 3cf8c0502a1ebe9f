"""What `gpuwarden serve` runs: the admission server and its rules."""
