"""`Clipper(rule, fused=True)`: a step in a handful of Triton kernels.

`_dry_run` runs the core's step on the recording `xp` of `_graph` and `_namespace`. `_source` writes
the graph out as kernels, which `_statistics` launches. `_passes` reads and scales the gradients
with the kernels of `_triton`. `_check` compares all this with plain operations, and `_step` uses
it or falls back.
"""
