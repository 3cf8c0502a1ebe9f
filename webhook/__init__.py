"""What `gpuwarden serve` runs: the admission server and its rules."""

from webhook import moved

moved.install()
