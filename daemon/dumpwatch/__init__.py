"""Watches training jobs and names where a fault began."""

__version__ = "0.2.0"
