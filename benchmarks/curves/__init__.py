"""Real training curves: the runs that make them, and how well the rules judge them."""
