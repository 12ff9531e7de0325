"""Build the C library for this Python environment, with cffi's embedding mode."""

import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import redirect_stdout
from importlib.metadata import version
from pathlib import Path

import cffi

from prism.errors import PrismError
from prism.storage import written_atomically

_HERE = Path(__file__).parent
_IN_C = ("prism_version", "prism_string_free")
_START = """
import importlib.util, site
if not importlib.util.find_spec("prism"):  # the host had started a Python of its own
    site.addsitedir({packages!r})
from _prism_library import ffi, lib
from prism.engine.library.exports import Exports
Exports(ffi, lib)
"""


def _compiler() -> list[str]:
    command = shlex.split(os.environ.get("CC", "")) or [next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")]
    if not shutil.which(command[0]):
        raise PrismError(
            f"building the library needs a C compiler, and {command[0]} was not found; install one or set CC"
        )
    return command


def _shared_python(suffix: str) -> Path:
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}{suffix}"
    for folder in (sysconfig.get_config_var("LIBDIR"), sysconfig.get_config_var("LIBPL"), f"{sys.base_prefix}/lib"):
        if (library := Path(folder, name)).exists() and Path(sysconfig.get_path("include"), "Python.h").exists():
            return library
    raise PrismError(f"building the library needs Python.h and {name}; install Python's development package")


def _declarations() -> str:
    """The header as cffi reads it, with the functions renamed to those that `library.c` forwards to."""
    header = re.sub(r"/\*.*?\*/|#ifdef __cplusplus.*?#endif|#[^\n]*", "", (_HERE / "prism.h").read_text(), flags=re.S)
    declarations = [text for text in header.split(";") if not any(name in text for name in _IN_C)]
    renamed = (re.sub(r"(.*)\bprism_(\w+\()", r'extern "Python" \1py_\2', text.strip()) for text in declarations)
    return ";\n".join(renamed) + "char *strdup(const char *);"


def _source() -> str:
    constants = {"PRISM_VERSION": version("prism-supervised-inference"), "PRISM_PYTHON": sys.executable}
    spelled = {name: "".join(f"\\{byte:03o}" for byte in os.fsencode(text)) for name, text in constants.items()}
    ffi = cffi.FFI()
    ffi.embedding_api("")
    ffi.cdef(_declarations())
    defines = "".join(f'#define {name} "{text}"\n' for name, text in spelled.items())
    ffi.set_source("_prism_library", defines + (_HERE / "library.c").read_text())
    ffi.embedding_init_code(_START.format(packages=sysconfig.get_path("purelib")))
    with redirect_stdout(None):
        ffi.emit_c_code(source := io.StringIO())  # type: ignore[arg-type]
    return source.getvalue()


def build(folder: Path) -> list[Path]:
    """Write the library and its header. Each replaces an older one whole, so a program that uses that runs on."""
    if sys.platform == "darwin":
        name, linking = "libprism.dylib", ["-Wl,-install_name,@rpath/libprism.dylib"]
    else:  # Python cannot be unloaded, so neither can this
        name, linking = "libprism.so", ["-Wl,-soname,libprism.so", "-Wl,-z,nodelete", "-ldl"]
    compiler, python = _compiler(), _shared_python(Path(name).suffix)
    includes = [f"-I{path}" for path in (_HERE, sysconfig.get_path("include"), sysconfig.get_path("platinclude"))]
    with tempfile.TemporaryDirectory() as scratch:
        (source := Path(scratch, "prism.c")).write_text(_source())
        options = ["-shared", "-fPIC", "-O2", "-pthread", "-fvisibility=hidden", *includes, "-o", f"{scratch}/{name}"]
        linking += [str(python), "-Xlinker", "-rpath", "-Xlinker", str(python.parent)]
        done = subprocess.run([*compiler, *options, source, *linking], capture_output=True, text=True, check=False)
        if done.returncode:
            raise PrismError(f"the C compiler failed:\n{done.stderr.strip()[-2000:]}")
        folder.mkdir(parents=True, exist_ok=True)
        for made, mode in ((Path(scratch, name), 0o755), (_HERE / "prism.h", 0o644)):
            with written_atomically(folder / made.name, mode) as temporary:
                temporary.write_bytes(made.read_bytes())
    return [folder / name, folder / "prism.h"]
