"""Finds the records that have not been examined yet."""
