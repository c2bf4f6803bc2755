"""Compiles the C files for a wheel or an editable install, under the names in `system/native.py`.

The compiler comes from the package `ziglang`, so the machine needs none.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

MACHINES = {
    "tfos_app/training/exchange/kernel.c": ["x86_64"],
    "tfos_app/models/embeddings/loops.c": ["x86_64", "aarch64"],
    "tfos_app/data/feed/blake2b.c": ["x86_64"],
    "tfos_app/filesystem/plugin.c": ["x86_64", "aarch64"],
}
FLAGS = "-std=c11 -O3 -fno-math-errno -ffp-contract=off -s -shared -fPIC -Wall -Wextra -Werror"


class KernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # It lasts until the build ends. A wheel's build must not write to the source tree.
        self._work = tempfile.TemporaryDirectory()
        for name, machines in MACHINES.items():
            source = Path(self.root, name)
            libraries = [self._compiled(source, machine) for machine in machines]
            if version == "editable":
                # Removed and not overwritten, since a running node may have it mapped.
                for older in source.parent.glob(f"{source.stem}-*.so"):
                    older.unlink()
            for built in libraries:
                if version == "editable":
                    shutil.copy(built, source.parent)
                else:
                    place = PurePosixPath(name).with_name(built.name)
                    build_data["force_include"][str(built)] = str(place)

    def _compiled(self, source: Path, machine: str) -> Path:
        digest = hashlib.sha256(source.read_bytes()).hexdigest()[:12]
        built = Path(self._work.name, f"{source.stem}-{machine}-{digest}.so")
        caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), self._work.name)
        compiler = [sys.executable, "-m", "ziglang", "cc", "-target", f"{machine}-linux-gnu.2.28"]
        # TensorFlow's own wheels need AVX.
        flags = [*FLAGS.split(), *(["-mavx"] if machine == "x86_64" else [])]
        command = [*compiler, *flags, source, "-o", built]
        subprocess.run(command, env=os.environ | caches, check=True)
        return built

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._work.cleanup()
