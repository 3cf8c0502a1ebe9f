"""What the server reads from the API server, so that the rules need no I/O of their own."""
