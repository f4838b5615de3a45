"""What the daemon's snapshots hold, and how they are written and read."""
