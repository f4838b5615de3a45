"""NaN and infinity: where each began, what became of it, and how to say so."""
