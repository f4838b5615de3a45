"""Each source is a package that turns one producer's files into rows of the table. `known.py` lists them."""
