import re

import numpy as np
import pytest

from prism import ModelError
from prism.kernels.cache import cached
from prism.kernels.cpu.compiler import Compiler
from prism.kernels.cpu.dot import DotLayout
from prism.kernels.cpu.layout import multiply
from prism.kernels.cpu.lookup import LookupLayout
from prism.kernels.cpu.targets import AVX2, AVX512, PORTABLE, X86, choose_target
from prism.kernels.emit import F32, I16
from prism.kernels.kernel import Kernel
from prism.kernels.matrix import Integers, Levels


def each(code, operation):
    source, out = (code.pointer(code.arguments[index], I16 if index == operation else F32) for index in range(2))
    with code.loop(0, code.arguments[2], 8) as at:
        x = (source + at).load(8)
        (out + at).store(code.from_half(x) if operation == 0 else code.to_half(x) if operation == 1 else x.exp())


def apply(team, operation, values, dtype):
    out = np.empty(len(values), dtype)
    team.compiler.function(each, operation)(values.ctypes.data, out.ctypes.data, len(values), 0)
    return out


def test_every_half_float_converts_both_ways(team):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(apply(team, 0, halves, np.float32), halves.astype(np.float32))
    finite = halves[np.isfinite(halves)].astype(np.float32)
    ties = (finite + np.roll(finite, 1)) / 2
    floats = np.concatenate([finite, ties, np.random.default_rng(0).integers(0, 2**32, 1 << 16, np.uint32).view("f4")])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(apply(team, 1, floats, np.float16), floats.astype(np.float16))


def test_exp(team):
    x = np.linspace(-86, 87, 8000, dtype=np.float32)
    np.testing.assert_allclose(apply(team, 2, x, np.float32), np.exp(np.float64(x)), rtol=3e-7)
    edges = np.array([-np.inf, -1e30, -88, 0, np.nan, 0, 0, 0], np.float32)
    np.testing.assert_array_equal(apply(team, 2, edges, np.float32), [0, 0, 0, 1, np.nan, 1, 1, 1])


@pytest.mark.skipif(not X86, reason="LLVM is set up for this machine's family only")
@pytest.mark.parametrize(("target", "register", "dot"), [(AVX512, "zmm", "vpdpbusd"), (AVX2, "ymm", "vpmaddubsw")])
def test_tiles_use_the_intended_instructions_and_stay_in_registers(target, register, dot, tmp_path):
    for layout, instruction in [
        (LookupLayout(target, Levels((-1, 1), 128)), "vpshufb"),
        (DotLayout(target, Integers((8,))), dot),
    ]:
        text = Compiler(target, tmp_path).assembly(Kernel(multiply, (layout, layout.token_tiles[:1])))
        uses = len(re.findall(rf"{instruction}\s.*%{register}", text))
        assert uses >= 64
        assert len(re.findall(r"vmovdq\w+\s+%.mm\d+, .*\(%r[sb]p", text)) < uses / 8


def test_a_target_can_be_forced(monkeypatch):
    monkeypatch.setenv("PRISM_KERNELS", "Portable")
    assert choose_target() is PORTABLE
    monkeypatch.setenv("PRISM_KERNELS", "mmx")
    with pytest.raises(ModelError, match=r"PRISM_KERNELS.*portable"):
        choose_target()


def test_the_cache_serves_only_what_is_whole_and_private(tmp_path):
    folder = tmp_path / "kernels"
    assert cached(folder, "a", lambda: b"first") == b"first"
    assert cached(folder, "a", lambda: b"second") == b"first"
    (entry,) = folder.iterdir()
    assert (folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cached(folder, "a", lambda: b"third") == b"third"
    entry.chmod(0o666)
    assert cached(folder, "a", lambda: b"fourth") == b"fourth"
    assert cached(entry / "not a folder", "a", lambda: b"fifth") == b"fifth"
