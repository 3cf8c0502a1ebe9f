"""What the server keeps of its work: a log line and an Event for a change of a setting, and daily counts."""
