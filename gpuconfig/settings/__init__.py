"""gpuwarden's own config file."""
