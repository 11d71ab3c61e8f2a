"""Runs nox, installing it into .nox/ first, so that nothing but Python is needed.

`python dev.py` runs every check. Any arguments go to nox: `python dev.py --list`.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
HOME = ROOT / ".nox" / "_nox"
PYTHON = HOME / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

if not PYTHON.exists():
    venv.create(HOME, with_pip=True)
subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", "nox[uv]>=2025.2"], check=True)
sys.exit(subprocess.run([PYTHON, "-m", "nox", *sys.argv[1:]], cwd=ROOT).returncode)
