"""Many cases to one launch: what a worker script needs, and what its test needs to read it."""

import ast
import gc
import json
import os
import signal
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

import clipcore

HERE = Path(__file__).parent
CASES = {}
RULES = [
    "clip_norm(0.5)",
    "clip_norm(0.5, norm_type=1, scope='tensor')",
    "autoclip(30, norm_type='inf', scope='shared')",
    "zclip(warmup_steps=2, norm_type=3, scope='tensor', exclude='2.bias')",
    "ema_clip(warmup_steps=2, warmup_clip=agc(unit_axis=None))",
    "spike_guard(nonfinite='zero')",
    "agc(0.1, unit_axis=0)",
    "agc(0.1, unit_axis=1)",
    "clip_value(0.1)",
    "normalize()",
    "standardize()",
    "chain(clip_norm(3), partition({'0': adagc(warmup_steps=2), '2.bias': clip_value(1e-3)}, "
    "autoclip(30, scope='tensor')), spike_guard())",
]


def build(text):
    return eval(text, vars(clipcore).copy())


def case(function):
    CASES[function.__name__] = function
    return function


def folder():
    return Path(sys.argv[1])


def run_cases(cases):
    """Run all cases, or those named after the folder, writing each result as it comes."""
    warnings.simplefilter("ignore")
    gc.freeze()  # Or each collection walks the framework, and DeepSpeed forces dozens.
    gc.set_threshold(100_000, 20, 100)
    results = {}
    for name in sys.argv[2:] or cases:
        try:
            cases[name]()
            results[name] = "passed"
        except BaseException:
            results[name] = traceback.format_exc()
        (folder() / f"rank-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(results))
        if results[name] != "passed" and "RANK" in os.environ:
            sys.exit(results[name])  # The ranks are out of step now.


def names_in(script):
    """A script's cases, found without importing it."""
    functions = [n for n in ast.parse((HERE / script).read_text()).body if hasattr(n, "name")]
    return [f.name for f in functions if "case" in map(ast.unparse, f.decorator_list)]


def launch(script, output, ranks=None, timeout=600):
    """Run a script, on loopback if it has ranks. Returns what it printed, and its exit code."""
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    torchrun += ["--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, *(torchrun if ranks else []), HERE / script, output]
    environment = {**os.environ, "PYTHONPATH": str(HERE.parent)}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            return process.communicate(timeout=timeout)[0], process.returncode
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGTERM)  # torchrun passes this on to its ranks.
            return process.communicate()[0] + "\ntimed out", 1


def results_of(script, output, ranks=None):
    """A function that asserts that a case passed on every rank."""
    printed, _ = launch(script, output, ranks)
    results = [json.loads(file.read_text()) for file in sorted(output.glob("rank-*.json"))]

    def check(name):
        found = [result.get(name, f"did not run:\n{printed[-3000:]}") for result in results]
        assert found == ["passed"] * (ranks or 1), "\n".join(found) or printed[-3000:]

    return check
