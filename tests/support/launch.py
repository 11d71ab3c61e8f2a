"""Runs scripts, or files of pytest cases, in new processes.

That is for ranks, and for set-ups of a framework that cannot be undone. Cases run under the
project's own settings, so a warning from clipcore that a case does not expect fails it.
"""

import contextlib
import importlib.machinery
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

TESTS = Path(__file__).parents[1]
FRAMEWORKS = {"tensorflow", "jax", "jaxlib", "torch", "optax", "flax", "tf_keras"}
NEEDED = {"tensorflow": {"tensorflow"}, "jax": {"jax", "jaxlib"}, "torch": {"torch"}}


def keras_on(backend):
    """The environment of a machine that has only this back end's framework."""
    return {"KERAS_BACKEND": backend, "NOT_INSTALLED": " ".join(FRAMEWORKS - NEEDED[backend])}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
        return [stack.enter_context(server).getsockname()[1] for server in servers]


def torch_ranks(count):
    """Each rank's environment, as torchrun sets it, on loopback."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(*free_ports(1))}
    shared.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    if sys.platform == "linux":
        shared["GLOO_SOCKET_IFNAME"] = "lo"
    return [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


def shared_folder():
    """For a case: a folder that all of its launch's processes see, and the launching test too."""
    return Path(os.environ["SHARED_FOLDER"])


def run_python(arguments, environments, folder, timeout=900):
    """Start one process for each environment, all at once. Returns their exit codes and output."""
    logs = [folder / f"output_{number}.log" for number in range(len(environments))]
    folders = [str(TESTS), str(TESTS / "support"), os.environ.get("PYTHONPATH")]
    paths = os.pathsep.join(filter(None, folders))
    shared = {**os.environ, "PYTHONPATH": paths, "SHARED_FOLDER": str(folder)}
    processes = []
    try:
        for number, (log, own) in enumerate(zip(logs, environments, strict=True)):
            with log.open("w") as output:
                environment = {**shared, **own, "PROCESS_NUMBER": str(number)}
                command = [sys.executable, *arguments]
                options = {"cwd": TESTS, "env": environment, "stdout": output, "stderr": output}
                processes.append(subprocess.Popen(command, **options))
        deadline = time.monotonic() + timeout
        while None in (codes := [p.poll() for p in processes]) and time.monotonic() < deadline:
            if any(codes):  # The others may be waiting for that one, in a collective.
                deadline = min(deadline, time.monotonic() + 15)
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return codes, "\n".join(log.read_text() for log in logs)


def run_cases(arguments, environments, folder, subtests, python_arguments=()):
    """Run pytest with these arguments in each environment, and report each case as a subtest."""
    in_step = ["--exitfirst"] if len(environments) > 1 else []
    command = [*python_arguments, "-m", "launch", *arguments, *in_step]
    codes, output = run_python(command, environments, folder)
    print(output)
    reports = sorted(folder.glob("report_*.xml"))
    for rank, report in enumerate(reports):
        for case in ElementTree.parse(report).iter("testcase"):
            with subtests.test(case.get("name"), rank=rank):
                skip = case.find("skipped")
                if skip is not None and skip.get("message").startswith("only on"):
                    pytest.skip(skip.get("message"))
                assert len(case) == 0, case[0].text  # A failure, an error or any other skip.
    assert (codes, len(reports)) == ([0] * len(codes), len(codes))


def hide(packages):
    """Make imports, and searches for them, come up empty."""

    class Finder(importlib.machinery.PathFinder):
        @classmethod
        def find_spec(cls, name, path=None, target=None):
            return None if name in packages else super().find_spec(name, path, target)

    sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = Finder


if __name__ == "__main__":
    hide(os.environ.get("NOT_INSTALLED", "").split())
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    os.environ.pop("PYTEST_ADDOPTS", None)

    own = shared_folder() / f"report_{os.environ['PROCESS_NUMBER']}"
    options = ["-pno:cacheprovider", "-oaddopts=", "--import-mode=importlib"]
    options += [f"--junitxml={own}.xml", f"--basetemp={own}"]
    sys.exit(pytest.main(["-v", "--tb=short", *options, *sys.argv[1:]]))
