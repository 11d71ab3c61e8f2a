"""Every task. With no arguments, nox runs the checks that CI runs."""

import argparse

import nox

nox.options.sessions = ["lint", "tests"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")


def group(*names):
    return nox.project.dependency_groups(PROJECT, *names)


@nox.session
def lint(session):
    """Run ruff on all code."""
    session.install(*group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def tests(session):
    """Run mypy and pytest, which both need every framework. Arguments go to pytest."""
    session.install("--editable", ".[demo]", *group("dev"))
    session.run("mypy")
    session.run("pytest", "--numprocesses=auto", "--maxprocesses=4", *session.posargs)


@nox.session
def demo(session):
    """Train on digits with corrupt batches: `-- --framework torch|jax|tensorflow`."""
    parser = argparse.ArgumentParser(prog="demo")
    parser.add_argument("--framework", choices=["torch", "jax", "tensorflow"], default="jax")
    options, rest = parser.parse_known_args(session.posargs)
    session.install("--editable", f".[demo,{options.framework}]", *group(options.framework))
    session.run("python", f"examples/train_{options.framework}.py", *rest)
