"""Gathers records into steps, in order, and keeps their history."""
