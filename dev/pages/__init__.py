"""The reference pages that `make generate` writes into docs/reference/."""
