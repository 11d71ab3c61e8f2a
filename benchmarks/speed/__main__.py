"""Runs each suite in a process of its own, one after the other."""

import argparse
import os
import subprocess
import sys

SUITES = {
    "guard": ("guard_suite", {}),
    "torch": ("torch_suite", {}),
    "shapes": ("shapes_suite", {}),
    "host": ("host_suite", {}),
    "gpu": ("gpu_suite", {}),
    "jax": ("jax_suite", {}),
    "tensorflow": ("tensorflow_suite", {}),
    **{
        f"keras-{backend}": ("keras_suite", {"KERAS_BACKEND": backend})
        for backend in ("tensorflow", "jax", "torch")
    },
}

parser = argparse.ArgumentParser(prog="bench", description=__doc__)
parser.add_argument("--suite", nargs="+", choices=SUITES, default=list(SUITES))
parser.add_argument(
    "--device", default="cpu", help="for the guard, torch, shapes and gpu suites, such as cuda"
)
parser.add_argument("--only", default="", help="run only the cases whose title contains this")
options = parser.parse_args()

for suite in options.suite:
    module, settings = SUITES[suite]
    environment = {"TF_CPP_MIN_LOG_LEVEL": "3", **os.environ, **settings}
    command = [sys.executable, "-m", f"speed.{module}", options.only, options.device]
    subprocess.run(command, env=environment, check=True)
