"""`clipcore run`, which guards a PyTorch script without an edit to it.

`launch` starts the script in a new Python, with the folder `startup` on its path. Python imports
the `sitecustomize` module from there, which installs the patches in `_patches`. The script is thus
run by Python itself, and the processes that it starts are guarded too.

Nothing here imports NumPy or PyTorch before the script does, because scripts often set variables
such as `CUDA_VISIBLE_DEVICES` and `OMP_NUM_THREADS` first.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

_VARIABLE = "CLIPCORE_RUN"


class RunOptions(NamedTuple):
    """The command's options, which reach each of the script's processes through a variable.

    Attributes:
        rule: The text of the guards' rule, or None for the default.
        recover: Whether the guards may roll back.
        limit_rate: Whether they may lower a learning rate that is far too high.
        state_file: The absolute path at which to save their state, if there is one.
        marker_file: An empty file, which the first process to find an optimizer deletes.
        main_process: The id of the process that runs the script itself.
    """

    rule: str | None = None
    recover: bool = True
    limit_rate: bool = True
    state_file: str | None = None
    marker_file: str | None = None
    main_process: int | None = None


def launch(arguments: Sequence[str], options: RunOptions) -> NoReturn:
    """Replace this process with `python ARGUMENTS`, in which each optimizer gets a guard."""
    descriptor, marker_file = tempfile.mkstemp(prefix="clipcore-run-")
    os.close(descriptor)
    options = options._replace(marker_file=marker_file, main_process=os.getpid())
    paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ[_VARIABLE] = json.dumps(options)
    command = [sys.executable, *arguments]
    if os.name == "nt":  # Windows cannot replace a process.
        sys.exit(subprocess.call(command))
    os.execv(sys.executable, command)


def read_options() -> RunOptions | None:
    """Return the options that `launch` has passed on, or None if the variable has been removed."""
    return RunOptions(*json.loads(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None


def say(message: str) -> None:
    """Write to standard error on the first rank, even if the script has redirected the stream."""
    if is_first_rank():
        print(f"clipcore: {message}", file=sys.__stderr__, flush=True)


def is_first_rank() -> bool:
    """Return False in all processes of a distributed run but one."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    return os.environ.get("RANK", "0") == "0"
