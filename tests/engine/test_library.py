"""The C library, from C programs and through ctypes."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from importlib.metadata import version
from pathlib import Path

import pytest

from prism import Engine
from prism.engine.library.build import build
from prism.storage import cache_root
from tests.support.processes import is_gone, wait_until
from tests.support.tiny import END_THINK, THINK, scripted
from tests.support.worker import PRISM

ROOT = Path(__file__).parents[2]
TOKEN_CALLBACK = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_int)
INFO = "path model_type family layers hidden_size vocab_size quant format checkpoint_bytes streamed_bytes device"
INFO += " threads mmap speculative load_secs coreml actor_pid"
STATS = "prompt_tokens prefill_secs prefill_tok_s generated_tokens decode_secs decode_tok_s forwards drafted accepted"
STATS += " acceptance context_tokens"

pytestmark = pytest.mark.skipif(not shutil.which("cc") and not os.environ.get("CI"), reason="there is no C compiler")


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library") / "new, and spaced"
    done = run(PRISM, "build-library", folder)
    assert done.stdout.splitlines()[1:] == [str(folder / "prism.h")], done.stderr
    return Path(done.stdout.splitlines()[0])


def compiled(source, library, folder, *options):
    warnings = ["-Wall", "-Wextra", "-Werror"]
    done = run("cc", *warnings, source, f"-I{library.parent}", "-pthread", "-o", folder / "program", *options)
    assert done.returncode == 0, done.stderr
    return folder / "program"


def test_the_example(library, slow_hub, slow, tmp_path, monkeypatch):
    linking = [library, "-Xlinker", "-rpath", "-Xlinker", library.parent]
    tour = compiled(ROOT / "examples/library_tour.c", library, tmp_path, "-std=c99", "-pedantic", *linking)
    with Engine(slow) as engine:
        engine.set("system", "Be brief.")
        engine.set("max_tokens", 24)
        replies = [engine.send("Name a river."), engine.send("Tell me a long story about a river.", lambda *_: True)]
        replies.append(engine.send("Name a lake."))
    shutil.copytree(cache_root() / "kernels", tmp_path / "cache/kernels")
    monkeypatch.setenv("PRISM_CACHE_DIR", str(tmp_path / "cache"))  # one that has not heard of the model
    done = run(tour, "org/m", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "") and slow_hub.resumed()
    lines = done.stdout.splitlines()
    assert lines[0] == f"Prism {version('prism-supervised-inference')}"
    assert lines[1].startswith("cancelling m-Q8_0.gguf (1 of 1) at ")
    assert lines[4:5] + lines[6:] == [
        f"reply: {replies[0].content}",
        f"cancelled: {replies[1].content}",
        "refused: text is NULL",
        "refused: text is not valid UTF-8: unexpected end of data at byte 3",
        "survived: internal fault, which undid this call: the actor was killed by SIGKILL",
        f"reply: {replies[2].content}",
    ]


def test_a_plug_in_host_with_another_environment_is_left_as_it_was(library, tiny, tmp_path):
    host = compiled(Path(__file__).with_name("host.c"), library, tmp_path, "-ldl")
    (tmp_path / "prism.py").write_text("raise SystemExit('the working folder is not for imports')")
    environment = {"LANG": "C.UTF-8", "PYTHONHOME": "/none", "PRISM_CACHE_DIR": os.environ["PRISM_CACHE_DIR"]}
    done = run(host, shutil.copy(library, tmp_path), tiny, env=environment, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    *errors, info = done.stdout.splitlines()
    assert errors == ["engine is NULL"] * 4
    wait_until(lambda: is_gone(json.loads(info)["actor_pid"]))


def test_a_library_whose_python_has_gone_fails_with_a_reason(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "gone/bin/python"))
    paths = sysconfig.get_paths() | {"purelib": str(tmp_path / "gone/lib")}
    monkeypatch.setattr(sysconfig, "get_path", paths.get)
    library = build(tmp_path)[0]
    done = run(compiled(Path(__file__).with_name("host.c"), library, tmp_path, "-ldl"), library, tiny)
    assert done.returncode == 1 and done.stdout.count("gone/bin/python; if that has moved") == 4


def test_building_says_what_it_lacks(tmp_path):
    done = run(PRISM, "build-library", tmp_path / "lib", env={"PATH": str(tmp_path)})
    assert done.returncode == 1 and "needs a C compiler" in done.stderr and not (tmp_path / "lib").exists()


def test_every_function_from_a_python_host(library, tmp_path):
    c = ctypes.CDLL(library)
    c.prism_last_error.restype = c_char_p
    for name in ("devices", "download", "engine_load", "engine_info_json", "engine_stats_json"):
        getattr(c, f"prism_{name}").restype = c_void_p

    def owned(address):
        text = ctypes.string_at(address).decode()
        c.prism_string_free(c_void_p(address))
        return text

    def fails(name, *arguments, saying):
        assert getattr(c, f"prism_{name}")(*arguments) in (-1, None) and saying in c.prism_last_error().decode()

    model = bytes(scripted([THINK, "Hm", END_THINK, "a\0é", "b"]).write(tmp_path / "é.gguf"))
    assert owned(c.prism_devices()).startswith("cpu: ")
    assert owned(c.prism_download(model, None, None, None)) == model.decode()
    fails("download", None, None, None, None, saying="spec is NULL")
    fails("download", model, b"\xff", None, None, saying="cache_dir is not valid UTF-8")
    fails("engine_load", None, None, None, None, saying="model is NULL")
    fails("engine_load", model, b"\xff", None, None, saying="options is not valid UTF-8")
    fails("engine_load", model, b"mmap=1", None, None, saying="mmap is not supported")
    fails("engine_load", model, b"hang_timeout=0.1", None, None, saying="hang_timeout cannot be")
    fails("engine_load", b"/none.gguf", None, None, None, saying="/none.gguf: No such file")
    engine, heard = c_void_p(c.prism_engine_load(model, b"threads=1", None, None)), []

    @TOKEN_CALLBACK
    def listen(user, text, length, thinking):
        heard.append((user, ctypes.string_at(text, length).decode(), thinking, c.prism_engine_reset(engine)))
        c.prism_engine_free(engine)
        return 0

    assert c.prism_engine_send(engine, b"Hi", listen, c_void_p(5)) == 0
    assert heard == [(5, "Hm", 1, -1), (5, "a\0é", 0, -1), (5, "b", 0, -1)] and b"callback" in c.prism_last_error()
    fails("engine_set", engine, None, b"1", saying="key is NULL")
    fails("engine_set", engine, b"seed", None, saying="seed cannot be")
    fails("engine_set", engine, b"system", b"\xff", saying="value is not valid UTF-8")
    fails("engine_complete", engine, b"", None, None, saying="no tokens")
    assert c.prism_engine_set(engine, b"system", None) == c.prism_engine_set(engine, b"max_tokens", b"2") == 0
    assert (c.prism_engine_reset(engine), c.prism_engine_complete(engine, b"abc", None, None)) == (0, 1)
    assert b"no tokens" in c.prism_last_error()
    info, stats = (json.loads(owned(call(engine))) for call in (c.prism_engine_info_json, c.prism_engine_stats_json))
    assert (list(info), list(stats)) == (INFO.split(), STATS.split())
    assert (info["speculative"], info["coreml"], info["threads"], stats["context_tokens"]) == ("None", None, 1, 5)
    for handle in (engine, None):
        c.prism_engine_free(handle)
    c.prism_string_free(None)
    for handle, saying in ((engine, "freed"), (None, "engine is NULL")):
        for name, more in (("set", 2), ("send", 3), ("complete", 3), ("reset", 0), ("info_json", 0), ("stats_json", 0)):
            fails(f"engine_{name}", handle, *[None] * more, saying=saying)
