"""What has happened: one node's timeline, and the report of what the rules have done."""
