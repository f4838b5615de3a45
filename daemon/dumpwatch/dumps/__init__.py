"""One module per format. Each fills the table of `dumpwatch.table`."""
