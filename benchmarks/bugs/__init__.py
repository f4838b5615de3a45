"""Everyday bugs that make no NaN, the sound habits that look like them, and long sound runs."""
