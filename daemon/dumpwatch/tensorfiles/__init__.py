"""Files that hold the elements of tensors: finding the elements, and measuring them."""
