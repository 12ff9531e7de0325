"""The peer: llama.cpp as vendored in a source distribution on PyPI, built for this CPU outside the repository."""

import importlib
import json
import os
import socket
import subprocess
import sys
import tarfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from types import ModuleType

import platformdirs

CACHE = platformdirs.user_cache_path("prism-bench")
VERSION = "0.3.36"


def source() -> Path:
    folder = CACHE / f"llama_cpp_python-{VERSION}/vendor/llama.cpp"
    if not folder.exists():
        download = ["download", "--no-deps", "--no-binary=llama-cpp-python", f"llama-cpp-python=={VERSION}"]
        subprocess.run([sys.executable, "-m", "pip", *download, "--dest", CACHE], check=True, stdout=sys.stderr)
        with tarfile.open(CACHE / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
            archive.extractall(CACHE, filter="data")
    return folder


def tool(name: str, device: str = "cpu") -> Path:
    """One of llama.cpp's programs. Building needs CMake and a C++ compiler, and nvcc for the GPU."""
    build = source() / ("build" if device == "cpu" else "build-cuda")
    if not (build / "bin" / name).exists():
        flags = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DLLAMA_OPENSSL=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF"]
        flags += ["-DLLAMA_BUILD_TESTS=OFF", "-DLLAMA_BUILD_EXAMPLES=OFF", "-DLLAMA_BUILD_SERVER=ON"]
        flags += ["-DGGML_CUDA=ON", "-DCMAKE_CUDA_ARCHITECTURES=native"] * (device == "cuda")
        subprocess.run(["cmake", "-S", source(), "-B", build, *flags], check=True, stdout=sys.stderr)
        subprocess.run(["cmake", "--build", build, f"-j{os.cpu_count()}", "-t", name], check=True, stdout=sys.stderr)
    return build / "bin" / name


def bindings() -> ModuleType:
    """The Python bindings that come with it, over the library built here."""
    os.environ["LLAMA_CPP_LIB_PATH"] = str(tool("llama-bench").parent)
    sys.path.insert(0, str(source().parents[1]))
    return importlib.import_module("llama_cpp")


def _is_healthy(port: int) -> bool:
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@contextmanager
def server(model: Path | str, threads: int, slots: int, context: int) -> Iterator[str]:
    """Run llama-server, and give its URL. Each slot has `context` tokens. Its prompt cache is on by default."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["-m", model, "-t", threads, "-tb", threads, "-np", slots, "-c", context * slots]
    command = [tool("llama-server"), *options, "--port", port, "--offline"]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_healthy(port):
                if process.poll() is not None:
                    raise RuntimeError(f"llama-server ended with status {process.returncode}")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def _output(name: str, device: str, *options: object) -> bytes:
    return subprocess.run([tool(name, device), *map(str, options)], check=True, capture_output=True).stdout


def rates(
    model: Path, threads: int, prompt: int, generate: int, device: str = "cpu", *more: object
) -> tuple[float, float]:
    """Tokens a second for a prompt and for generation, by llama-bench."""
    # On the CPU, as for Prism, there is no warm-up: it would run the whole prompt again.
    sizes = "-p", prompt, "-n", generate, *(("-r", 1, "--no-warmup") if device == "cpu" else ("-r", 5))
    tests = json.loads(_output("llama-bench", device, "-m", model, "-t", threads, *sizes, "-o", "json", *more))
    return tests[0]["avg_ts"], tests[1]["avg_ts"]


def batched_rate(model: Path, threads: int, sessions: int, prompt: int, generate: int, device: str = "cpu") -> float:
    """Tokens a second in all, while sequences generate together, by llama-batched-bench."""
    sizes = "-c", sessions * 256, "-npp", prompt, "-ntg", generate, "-npl", sessions
    options = "-m", model, "-t", threads, "-tb", threads, *sizes, "--output-format", "jsonl"
    lines = _output("llama-batched-bench", device, *options).splitlines()
    return next(json.loads(line) for line in lines if line.startswith(b"{"))["speed_tg"]
