"""Records what a release saves, into tests/data/. Nothing recorded is ever recorded again.

Usage, in tests/ and with that release installed:
PYTHONPATH=support python -m compatibility.record FORMAT
It adds the scenarios that the format lacks. Run it again with `torchrun -m` to add DeepSpeed's.
"""

import json
import os
import sys
import warnings
from pathlib import Path

from compatibility import runs, scenarios

DATA = Path(__file__).parents[1] / "data"


def write(path, entries):
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    with path.open("w") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    from compatibility import attached  # Only here, since Keras's cases may run without PyTorch.

    version = int(sys.argv[1])
    folder = DATA / f"format_{version}"
    folder.mkdir(exist_ok=True)
    warnings.simplefilter("ignore")
    is_new = not (folder / "outputs.json").exists()
    outputs = {} if is_new else json.loads((folder / "outputs.json").read_text())
    for kind in [*scenarios.of_format(version), *attached.of_format(version)]:
        can_run = issubclass(kind, attached.DeepSpeedCheckpoint) == ("RANK" in os.environ)
        if can_run and kind.__name__ not in outputs:
            outputs[kind.__name__] = kind().resume(kind().save(folder, runs.FORMATS[version]))
    write(folder / "outputs.json", outputs)
