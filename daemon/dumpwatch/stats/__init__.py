"""Compiled, streaming reductions over the elements of a file."""
