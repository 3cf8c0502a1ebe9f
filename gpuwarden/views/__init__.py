"""What the fleet commands print, as JSON or for a terminal."""
