"""Builds the sdist and the wheel into dist/, and uses each as a user of this Python would.

`python dev.py -s package` runs it. Unlike test_package.py, it needs a package index.
"""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ["clipcore", *sorted(path.name for path in ROOT.glob("backends/*clipcore_*"))]
OUTSIDE = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
TRAIN = """
import json, clipcore
clip = clipcore.Clipper(clipcore.monitor(clipcore.spike_guard()))
for head in (1.0, 1.0, 90.0, 1.0):
    clip({"body": [1.0], "head": [head]})
print(json.dumps(clip.state_dict()))
"""
DESCRIBE = """
import json, clipcore
from importlib import metadata
files = [file.as_posix() for file in metadata.files("clipcore")]
print(json.dumps([clipcore.__file__, clipcore.__version__, metadata.version("clipcore"), files]))
"""


def run(*command, cwd, stdin=None):
    done = subprocess.run(
        command, cwd=cwd, env=OUTSIDE, input=stdin, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def use(distribution, folder):
    venv.create(folder / "env")
    scripts = folder / "env" / ("Scripts" if os.name == "nt" else "bin")
    python, clipcore = (shutil.which("python", path=scripts), scripts / "clipcore")
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-compile", distribution, cwd=folder)

    place, version, released, files = json.loads(run(python, "-c", DESCRIBE, cwd=folder))
    assert Path(place).resolve().is_relative_to(folder.resolve()), place
    assert version == released, f"__version__ is {version}, but the metadata say {released}"
    assert {f"{package}/py.typed" for package in PACKAGES} <= set(files), files
    if shutil.which("cc"):
        kernel = next(file for file in files if file.endswith(".portable.so"))
        ctypes.CDLL(str(Path(place).parents[1] / kernel))
    assert run(clipcore, "--version", cwd=folder) == f"clipcore {version}\n"
    assert "torch" in run(clipcore, "info", cwd=folder).partition("Not found")[2]

    state = run(python, "-c", TRAIN, cwd=folder)
    report = json.loads(run(clipcore, "report", "-", "--json", cwd=folder, stdin=state))
    (event,) = report["monitors"][0]["events"]
    assert (event["step"], event["tensors"][0]["name"]) == (3, "head"), event
    replay = run(clipcore, "replay", "-", "--rule", "2", "--json", cwd=folder, stdin="1\n5\n1\n")
    assert json.loads(replay)["rules"][0]["clipped_at"]["index"] == [1], replay


def main():
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        # The wheel is built from the sdist, which shows that the sdist is complete.
        run(sys.executable, "-m", "build", "--outdir", scratch / "dist", ROOT, cwd=scratch)
        (sdist,), (wheel,) = (scratch.glob(f"dist/*{ending}") for ending in (".tar.gz", ".whl"))
        run(sys.executable, "-m", "twine", "check", "--strict", sdist, wheel, cwd=scratch)
        for distribution in (sdist, wheel):
            use(distribution, scratch / distribution.suffix[1:])
            print(f"{distribution.name} installs and runs on Python {sys.version.split()[0]}")
        shutil.copytree(scratch / "dist", ROOT / "dist", dirs_exist_ok=True)


if __name__ == "__main__":
    main()
