"""Talking to the API server, and the plumbing that both commands share: documents, logs and tasks."""
