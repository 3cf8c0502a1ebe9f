"""Where objects come from, and how a fleet is read from there."""
