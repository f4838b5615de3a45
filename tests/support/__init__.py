"""What the tests and the benchmarks share: writers of dumps, drivers of the product, and plain models of it."""
