"""Every task. With no arguments, nox runs the checks that CI runs."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

import nox

nox.options.sessions = ["lint", "docs", "tests"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")
PARALLEL = ["--numprocesses=auto", "--maxprocesses=4"]
ON_DEVICE = ["--noconftest", "tests/device/on_card.py", "tests/device/fused.py"]
# Their pins conflict, so each has a dependency group and an environment of its own.
CONFIGURED = ["axolotl", "swift", "lightning-cli"]
# Each demo's extra, and the dependency group that pins its framework.
DEMOS = {
    "torch": ("torch", "torch"),
    "jax": ("jax", "jax"),
    "tensorflow": ("tensorflow", "tensorflow"),
    "keras": ("keras", "tensorflow"),
    "lightning": ("lightning", "torch"),
    "transformers": ("transformers", "torch"),
    "accelerate": ("accelerate", "torch"),
}


def group(*names):
    return nox.project.dependency_groups(PROJECT, *names)


def install_every_framework(session):
    """For a session on uv, which takes a fifth of pip's time."""
    # pip picks PyTorch's build, since its settings can point to the small one for CPUs.
    pip = [sys.executable, "-m", "pip", "--python", session.virtualenv.location, "install"]
    session.run_install(*pip, "--no-compile", "--no-deps", *group("torch"), external=True)
    session.install("--editable", ".[demo]", *group("dev"))
    session.install("--no-deps", *group("optimizers"))
    # uv compiles nothing, so the first process to import a module has to keep its bytecode.
    session.env["PYTHONDONTWRITEBYTECODE"] = None


@nox.session(venv_backend="uv")
def lint(session):
    """Run ruff on all code."""
    session.install(*group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session(venv_backend="uv")
def tests(session):
    """Run mypy and pytest, which both need every framework. Arguments go to pytest."""
    install_every_framework(session)
    with ThreadPoolExecutor() as pool:
        types = pool.submit(session.run, "mypy")  # It uses one core, so it runs beside the tests.
        session.run("pytest", *PARALLEL, *session.posargs)
        types.result()


@nox.session(venv_backend="uv")
def docs(session):
    """Build the site strictly into build/site, without any framework. `-- serve` shows it."""
    session.install(*group("docs"))
    session.run("python", "docs/site/build.py", *session.posargs)


@nox.session(python=["3.11", "3.13"])
def package(session):
    """Build the sdist and the wheel, check them, and use each outside the checkout."""
    session.install(*group("package"))
    session.run("python", "tests/check_distributions.py")


@nox.session(venv_backend="uv")
def quick(session):
    """Run ruff, the core's tests and the main numbers in each framework, in under two minutes."""
    install_every_framework(session)
    session.install(*group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    everywhere = "test_stream and autoclip or test_a_nesting_equals"
    chosen = f"not conformance or numpy or ({everywhere})"
    folders = ["tests/core", "tests/conformance"]
    drivers = "--drivers=numpy,torch,jax-jit,tf-function,keras"
    session.run("pytest", *PARALLEL, *folders, drivers, "-k", chosen, *session.posargs)


@nox.session(venv_backend="uv")
def sweeps(session):
    """Run every case on every adapter, layout and back end, where `tests` takes a sample."""
    install_every_framework(session)
    session.run("pytest", *PARALLEL, *session.posargs, env={"EVERY_CASE": "1"})


@nox.session
def optimizers(session):
    """Attach to every optimizer of torch.optim, timm, pytorch-optimizer and schedulefree."""
    session.install("--editable", ".", *group("torch", "testing"))
    session.install("--no-deps", *group("optimizers"))
    sweep = ["tests/backends/torch/attach/test_optimizers.py", "--every-optimizer", "-rs"]
    session.run("pytest", *PARALLEL, *sweep, *session.posargs)


@nox.session
def recipes(session):
    """Run the code of docs/recipes.md in each library. Arguments go to pytest."""
    session.install("--no-compile", *group("torch"))
    session.install("--no-compile", "--editable", ".", *group("torch", "jax", "recipes"))
    session.install("--no-compile", "--no-deps", *group("engines"))
    session.run("pytest", "tests/recipes", *session.posargs, env={"RECIPES": "1"})


@nox.session
@nox.parametrize("trainer", [nox.param(name, id=name) for name in CONFIGURED])
def configs(session, trainer):
    """Guard a tiny run from a trainer's YAML alone: `-s "configs(axolotl)"` for one trainer."""
    session.install("--no-compile", *group("torch"))
    session.install("--no-compile", "--editable", ".", *group("torch", "pytest", trainer))
    if trainer == "axolotl":
        session.install("--no-compile", "--no-deps", *group("axolotl-alone"))
    tests = ["--confcutdir=tests/configs", f"tests/configs/test_{trainer.replace('-', '_')}.py"]
    env = {"CONFIGS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
    session.run("pytest", *tests, *session.posargs, env={**env, "PYTHONDONTWRITEBYTECODE": None})


@nox.session
def fused(session):
    """Run the GPU kernels in Triton's interpreter, and compile them for an H100."""
    session.install("--editable", ".", *group("torch", "pytest"))
    session.install("--no-deps", *group("triton"))
    session.run("pytest", *ON_DEVICE, *session.posargs, env={"TRITON_INTERPRET": "1"})
    session.run("pytest", "--noconftest", "tests/device/compiled.py")


@nox.session
def gpu(session):
    """On a CUDA card, run the device tests and then the benchmarks."""
    session.install("--editable", ".[transformers]", *group("torch", "lightning", "pytest"))
    session.run("pytest", *ON_DEVICE, *session.posargs, env={"TRITON_INTERPRET": "0"})
    guards = ["tests/device/guard_on_card.py", "tests/device/trainers_on_card.py"]
    session.run("pytest", "--noconftest", *guards, *session.posargs)
    session.install("--no-deps", *group("peers"))
    suites = ["--suite", "guard", "gpu", "torch", "--device", "cuda"]
    session.run("python", "-m", "speed", *suites, env={"PYTHONPATH": "benchmarks"})


@nox.session
def oldest(session):
    """Run the tests on the lower bounds in pyproject.toml. Arguments go to pytest."""
    project = PROJECT["project"]
    extras = project["optional-dependencies"].values()
    bounded = {
        *project["dependencies"],
        *(requirement for extra in extras for requirement in extra),
    }
    pins = sorted(requirement.replace(">=", "==") for requirement in bounded)
    session.install("uv")  # pip takes very long to find old releases that fit together.
    session.run_install(
        "uv", "pip", "install", "--editable", ".", *pins, *group("testing", "types")
    )
    session.run_install("uv", "pip", "install", "--no-deps", *group("optimizers"))
    session.run("pytest", *PARALLEL, *session.posargs)


@nox.session
def demo(session):
    """Show a failing run, its rescue and the verdict, on digits: `-- --framework NAME`."""
    parser = argparse.ArgumentParser(prog="demo")
    parser.add_argument("--framework", choices=DEMOS, default="jax")
    options, rest = parser.parse_known_args(session.posargs)
    extra, pins = DEMOS[options.framework]
    session.install("--editable", f".[demo,{extra}]", *group(pins))
    session.run("python", f"examples/train_{options.framework}.py", *rest)


@nox.session
def bench(session):
    """Time clipcore beside its peers, on an otherwise idle machine: `-- --help`."""
    session.install("--editable", ".", *group("torch", "jax", "tensorflow", "lightning"))
    session.install("--no-deps", *group("peers"))
    session.run("python", "-m", "speed", *session.posargs, env={"PYTHONPATH": "benchmarks"})


@nox.session
def study(session):
    """Train small models with every rule. It resumes where it was stopped: `-- --help`."""
    run_study(session, "study")


@nox.session
def guard_study(session):
    """Train healthy and failing runs under a guard. It resumes where it was stopped."""
    run_study(session, "guard_study")


@nox.session
def real_models(session):
    """Fine-tune MiniLM and train a language model, under a guard, a fixed 1.0 and ZClip."""
    run_study(session, "guard_study.real_models")


@nox.session
def third_party(session):
    """Run TRL, stable-baselines3 and Lightning with and without `clipcore run`: `-- --help`."""
    session.install(*group("torch"))
    session.install("--editable", ".[demo]", *group("torch", "lightning", "third-party"))
    session.run("python", "-m", "third_party", *session.posargs, env={"PYTHONPATH": "benchmarks"})


def run_study(session, name):
    session.install("--editable", ".[demo]", *group("torch", "study"))
    session.install("--no-deps", *group("optimizers"))
    session.run("python", "-m", name, *session.posargs, env={"PYTHONPATH": "benchmarks"})
