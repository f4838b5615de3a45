"""Watches tensor dumps and names the operator where a fault began."""

__version__ = "0.1.0"
