"""Compiles the optional CPU kernel. Without a working compiler, the wheel is pure Python."""

import os
import platform
import re
import shlex
import subprocess
import sysconfig
import tempfile
import zlib
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "clipcore_torch/_compute/_native"
# Without fused multiply-adds, every variant gives the same bits.
FLAGS = ["-std=c11", "-O3", "-ffp-contract=off", "-fPIC", "-shared", "-pthread"]
VARIANTS = {"portable": []}
if platform.machine() == "x86_64":
    VARIANTS["avx2"] = ["-mavx2", "-mf16c"]


class CompileKernel(BuildHookInterface):
    def initialize(self, version, build_data):
        source = Path(self.root, "backends", PACKAGE, "kernel.c")
        self.scratch = tempfile.TemporaryDirectory()
        folder = source.parent if version == "editable" else Path(self.scratch.name)
        for variant, flags in VARIANTS.items():
            # With the second dot, tools that walk packages do not take it for a module.
            library = folder / f"kernel-{zlib.crc32(source.read_bytes()):08x}.{variant}.so"
            command = [*shlex.split(os.environ.get("CC", "cc")), *FLAGS, *flags]
            try:
                subprocess.run([*command, source, "-o", library], check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                self.app.display_warning(f"clipcore goes without its {variant} kernel: {error}")
                continue
            if version != "editable":
                build_data["force_include"][str(library)] = f"{PACKAGE}/{library.name}"
                system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
                # From macOS 11 on, a tag is valid only with a minor version of 0.
                system = re.sub(r"^macosx_(?!10_)(\d+)(?:_\d+)?_", r"macosx_\1_0_", system)
                build_data.update(pure_python=False, tag=f"py3-none-{system}")

    def finalize(self, version, build_data, artifact_path):
        self.scratch.cleanup()
