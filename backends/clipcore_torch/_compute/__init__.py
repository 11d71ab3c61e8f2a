"""Reading and scaling tensors: on a CPU, with `foreach`, compiled, in C and in Triton."""
