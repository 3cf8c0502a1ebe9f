"""One module for each subcommand: its options and output, and none of its logic."""
