"""The Numba source of the kernels. It is imported only to compile them: see `dumpwatch.stats.compiled`.

Kernels take addresses, allocate nothing and raise nothing, so their machine code needs neither Numba nor Python.
"""
