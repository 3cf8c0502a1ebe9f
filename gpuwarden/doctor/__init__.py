"""Proves with dry runs that an installation works, since a webhook that fails open fails in silence."""
