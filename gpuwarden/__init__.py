"""The command `gpuwarden`: the fleet tools, and the entry to the admission server."""
