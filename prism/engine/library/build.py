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
_WRITTEN_IN_C = ("prism_version", "prism_string_free")
_STARTUP_CODE = """
import importlib.util, site
if not importlib.util.find_spec("prism"):  # the host had started a Python of its own
    site.addsitedir({packages!r})
from _prism_library import ffi, lib
from prism.engine.library.exports import Exports
Exports(ffi, lib)
"""

if sys.platform == "darwin":
    _LIBRARY_NAME = "libprism.dylib"
    _LINKER_OPTIONS = ["-Wl,-install_name,@rpath/libprism.dylib"]
else:
    _LIBRARY_NAME = "libprism.so"
    # Python cannot be unloaded, so neither can this.
    _LINKER_OPTIONS = ["-Wl,-soname,libprism.so", "-Wl,-z,nodelete", "-ldl"]


def _compiler() -> list[str]:
    installed = [name for name in ("cc", "gcc", "clang") if shutil.which(name)]
    command = shlex.split(os.environ.get("CC", "")) or installed[:1] or ["cc"]
    if not shutil.which(command[0]):
        raise PrismError(
            f"building the library needs a C compiler, and {command[0]} was not found; install one or set CC"
        )
    return command


def _shared_python(suffix: str) -> Path:
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}{suffix}"
    has_header = Path(sysconfig.get_path("include"), "Python.h").exists()
    for folder in (sysconfig.get_config_var("LIBDIR"), sysconfig.get_config_var("LIBPL"), f"{sys.base_prefix}/lib"):
        library = Path(folder, name)
        if has_header and library.exists():
            return library
    raise PrismError(f"building the library needs Python.h and {name}; install Python's development package")


def _declarations() -> str:
    """The header as cffi reads it, with the functions renamed to those that `library.c` forwards to."""
    header = (_HERE / "prism.h").read_text()
    header = re.sub(r"/\*.*?\*/|#ifdef __cplusplus.*?#endif|#[^\n]*", "", header, flags=re.S)  # comments and directives
    declarations = [text for text in header.split(";") if not any(name in text for name in _WRITTEN_IN_C)]
    renamed = (re.sub(r"(.*)\bprism_(\w+\()", r'extern "Python" \1py_\2', text.strip()) for text in declarations)
    return ";\n".join(renamed) + "char *strdup(const char *);"


def _define(name: str, text: str) -> str:
    """Every byte is written in octal, since a path may hold any of them."""
    escaped = "".join(f"\\{byte:03o}" for byte in os.fsencode(text))
    return f'#define {name} "{escaped}"\n'


def _source() -> str:
    defines = _define("PRISM_VERSION", version("prism-supervised-inference")) + _define("PRISM_PYTHON", sys.executable)
    ffi = cffi.FFI()
    ffi.embedding_api("")
    ffi.cdef(_declarations())
    ffi.set_source("_prism_library", defines + (_HERE / "library.c").read_text())
    ffi.embedding_init_code(_STARTUP_CODE.format(packages=sysconfig.get_path("purelib")))
    source = io.StringIO()
    with redirect_stdout(None):
        ffi.emit_c_code(source)  # type: ignore[arg-type]
    return source.getvalue()


def _compile(library: Path) -> None:
    """The C source is written beside the library."""
    compiler = _compiler()
    python = _shared_python(library.suffix)
    source = library.with_name("prism.c")
    source.write_text(_source())
    includes = [f"-I{path}" for path in (_HERE, sysconfig.get_path("include"), sysconfig.get_path("platinclude"))]
    options = ["-shared", "-fPIC", "-O2", "-pthread", "-fvisibility=hidden", *includes, "-o", str(library)]
    linking = [*_LINKER_OPTIONS, str(python), "-Xlinker", "-rpath", "-Xlinker", str(python.parent)]
    done = subprocess.run([*compiler, *options, source, *linking], capture_output=True, text=True, check=False)
    if done.returncode:
        raise PrismError(f"the C compiler failed:\n{done.stderr.strip()[-2000:]}")


def _install(file: Path, folder: Path, mode: int) -> Path:
    with written_atomically(folder / file.name, mode) as temporary:
        temporary.write_bytes(file.read_bytes())
    return folder / file.name


def build(folder: Path) -> list[Path]:
    """Write the library and its header, and return their paths.

    Each replaces an older one whole, so a running program that uses the older one is not harmed.
    """
    with tempfile.TemporaryDirectory() as scratch:
        library = Path(scratch, _LIBRARY_NAME)
        _compile(library)
        folder.mkdir(parents=True, exist_ok=True)
        return [_install(library, folder, 0o755), _install(_HERE / "prism.h", folder, 0o644)]
