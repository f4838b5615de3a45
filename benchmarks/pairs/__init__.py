"""Pairs of real training runs with a known answer, for `dumpwatch compare`. docs/accuracy.md has their scores."""
