"""What outlives a fault: the content of snapshots, and the dumps that pruning spares."""
