"""Rules for a run's curves, which know nothing of tensors or incidents.

Each takes points in arrays of any length, keeps a small state, and gives the same result however they were split.
Points are gathered into blocks. The usual block is passed with one comparison and summed up once.
"""
