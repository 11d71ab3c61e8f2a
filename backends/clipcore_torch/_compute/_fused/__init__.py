"""`Clipper(rule, fused=True)`: a step in a handful of kernels.

`_passes` reads and scales the gradients with the kernels of `_triton`. In between, `_statistics`
runs the core's step on the norms alone, under `torch.compile`. `_check` compares all this with
plain operations, and `_step` uses it or falls back.
"""


class UnfusableError(Exception):
    """The fused kernels cannot take this step. The message ends a sentence after "because"."""
