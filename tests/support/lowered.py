"""Inspects a JAX program as it is lowered for CUDA, which needs no GPU."""

import re

import jax
import jax.export


def slow_on_a_gpu(function, *arguments):
    """List a function's uses of float64, and its branches, loops and calls, which may wait."""
    program = jax.export.export(jax.jit(function), platforms=["cuda"])(*arguments).mlir_module()
    # `platform_dependent` leaves a case on a case on a constant, which XLA resolves.
    slow, is_constant = re.findall(r"stablehlo\.(?:while|if|custom_call)|f64", program), {}
    for name, kind, operand in re.findall(r'(%\w+)\S* = "?([\w.]+)(?:"\((%\w+))?', program):
        is_case = kind == "stablehlo.case"
        if is_case and not is_constant.get(operand):
            slow.append(kind)
        is_constant[name] = kind == "stablehlo.constant" or (is_case and is_constant.get(operand))
    return slow
