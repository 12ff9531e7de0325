import re

import numpy as np
import pytest

from prism import ModelError
from prism.kernels.cache import cached
from prism.kernels.cpu.compiler import Compiler
from prism.kernels.cpu.integer.layout import DotLayout
from prism.kernels.cpu.lowbit.permutes import PermuteLayout
from prism.kernels.cpu.lowbit.shuffles import ShuffleLayout
from prism.kernels.cpu.products import multiply
from prism.kernels.cpu.targets import AVX2, AVX512, AVX_VNNI, NEON, PORTABLE, TARGETS, choose_target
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


# For each target: its look-up, its product of bytes, and the spill of a vector.
X86_SPILL = r"vmov\w+\s+%.mm\d+, .*Spill"
INSTRUCTIONS = {
    AVX512: (r"vpermw\s.*%zmm", r"vpdpbusd\s.*%zmm", X86_SPILL),
    AVX_VNNI: (r"vpshufb\s.*%ymm", r"\{vex\}\s+vpdpbusd\s.*%ymm", X86_SPILL),
    AVX2: (r"vpshufb\s.*%ymm", r"vpmaddubsw\s.*%ymm", X86_SPILL),
    NEON: (r"tbl\s.*16b", r"sdot\s.*4s", r"st[rp]\s+q\d+.*Spill"),
}


@pytest.mark.parametrize("target", TARGETS[:-1], ids=lambda target: target.name)
def test_tiles_use_the_intended_instructions_and_stay_in_registers(target, tmp_path):
    *wanted, spill = INSTRUCTIONS[target]
    low_bit = PermuteLayout if target.permute else ShuffleLayout
    layouts = low_bit(target, Levels((-1, 1), 128)), DotLayout(target, Integers((4,), zero=8))
    for layout, instruction in zip(layouts, wanted, strict=True):
        text = Compiler(target, tmp_path).assembly(Kernel(multiply, (layout, layout.token_tiles[:1], layout.batch)))
        uses = len(re.findall(instruction, text))
        assert uses >= 64
        assert len(re.findall(spill, text)) < uses / 8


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
