"""The checks, by subject. Each is a pure function of a fleet."""
