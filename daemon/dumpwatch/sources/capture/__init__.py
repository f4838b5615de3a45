"""The files that `dumpwatch capture` writes. docs/capture-format.md describes them."""
