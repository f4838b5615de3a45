"""msprobe's dumps of PyTorch and MindSpore: `dump.json`, and the tensor files and stacks beside it."""
