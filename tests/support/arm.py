"""An ARM64 Python under qemu-user, from conda-forge and PyPI. `python -m tests.support.arm ARGUMENTS` runs it."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import platformdirs

FOLDER = platformdirs.user_cache_path("prism-arm")
ROOT = Path(__file__).parents[2]


def _install():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    packages = [*project["dependencies"], "hypothesis", "pytest", "pytest-timeout", "pytest-xdist", "uvloop"]
    if (done := FOLDER / "installed").exists() and done.read_text() == repr(packages):
        return
    create = ["micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix"]
    subprocess.run([*create, FOLDER / "qemu", "qemu-execve-aarch64"], check=True)
    guest = ["--platform", "linux-aarch64", "python=3.11", "sysroot_linux-aarch64>=2.28", "libstdcxx"]
    subprocess.run([*create, FOLDER / "guest", *guest], check=True, env=os.environ | {"CONDA_OVERRIDE_GLIBC": "2.28"})
    wheels = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 35)] + [
        "--platform=manylinux2014_aarch64"
    ]
    options = [
        "--quiet",
        "--upgrade",
        "--only-binary=:all:",
        "--python-version=3.11",
        f"--target={FOLDER / 'packages'}",
    ]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *wheels, *packages], check=True)
    done.write_text(repr(packages))


def run(*arguments, cpu="neoverse-n1", output=subprocess.PIPE):
    """The default has dot products. A cortex-a72 has not."""
    _install()
    guest = FOLDER / "guest"
    emulator = [FOLDER / "qemu/bin/qemu-execve-aarch64", "-cpu", cpu, "-L", guest / "aarch64-conda-linux-gnu/sysroot"]
    settings = ["-E", f"LD_LIBRARY_PATH={guest / 'lib'}", "-E", f"PYTHONPATH={ROOT}:{FOLDER / 'packages'}"]
    command = [*emulator, *settings, guest / "bin/python3.11", *arguments]
    return subprocess.run(command, cwd=ROOT, stdout=output, stderr=subprocess.STDOUT, text=True, check=False)


if __name__ == "__main__":
    sys.exit(run(*sys.argv[1:], output=None).returncode)
