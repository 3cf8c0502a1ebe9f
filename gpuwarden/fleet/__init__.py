"""What `audit`, `explain` and `unpause` share. They need nothing installed in the cluster."""
