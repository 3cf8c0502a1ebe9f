"""What a person's command writes to nodes."""
