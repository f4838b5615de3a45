"""Tensors that the user saves: the files of `ops.TensorDump`, and any other `.npy` or `.pt` file."""
