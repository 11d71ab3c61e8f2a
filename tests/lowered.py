"""What a JAX program holds once it is lowered for CUDA, which needs no GPU."""

import re

import jax
import jax.export


def slow_on_a_gpu(function, *arguments):
    """Its branches, loops and calls to the host, which may each be a wait, and its float64."""
    program = jax.export.export(jax.jit(function), platforms=["cuda"])(*arguments).mlir_module()
    # `platform_dependent` leaves a case on a case on a constant, which XLA resolves.
    found, known = re.findall(r"stablehlo\.(?:while|if|custom_call)|f64", program), {}
    for name, kind, operand in re.findall(r'(%\w+)\S* = "?([\w.]+)(?:"\((%\w+))?', program):
        is_case = kind == "stablehlo.case"
        if is_case and not known.get(operand):
            found.append(kind)
        known[name] = kind == "stablehlo.constant" or (is_case and known.get(operand))
    return found
