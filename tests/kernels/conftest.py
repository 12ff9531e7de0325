from dataclasses import replace

import pytest

from prism.kernels.cpu.targets import AVX2, AVX512, AVX_VNNI, TARGETS, VectorCode, supported_targets
from prism.kernels.emit import I16, I32
from tests.support.reference import new_team

# Where the CPU lacks a target, its tiles and layouts still run on AVX2, with the missing instructions spelled out.
_HALF_AS_WIDE = {AVX512.shuffle: AVX2.shuffle, AVX512.high_words: AVX2.high_words}
_call = VectorCode.call
# AVX-VNNI differs from AVX2 in one instruction, which AVX-512 has too.
_PARAMETERS = [
    pytest.param(target, marks=[pytest.mark.slow] * (target is AVX_VNNI and target not in supported_targets()))
    for target in TARGETS
]


def _permuted(code, table, indices):
    """Through memory, in a loop, which compiles far faster than shuffles by a variable do."""
    if not hasattr(code, "permute_memory"):
        code.permute_memory = code.escaped(I16, 64)
    entries, places = code.permute_memory, code.permute_memory + 32
    entries.store(table)
    places.store(indices)
    with code.loop(0, 32) as lane:
        places[lane] = entries[places[lane] & 31]
    return places.load(32)


def _spelled_out(code, name, result, *arguments):
    if code.target in TARGETS:
        return _call(code, name, result, *arguments)
    if name == code.target.byte_quads:
        total, unsigned, signed = arguments
        pairs = unsigned.to(I32, signed=False) * signed.to(I32)
        return sum((pairs.shuffle(range(first, pairs.lanes, 4)) for first in range(4)), total)
    if name == code.target.permute:
        return _permuted(code, *arguments)
    if name not in _HALF_AS_WIDE:
        return _call(code, name, result, *arguments)
    half = type(result)(result.element, result.count // 2)
    low, high = (
        _call(code, _HALF_AS_WIDE[name], half, *(value.shuffle(lanes) for value in arguments))
        for lanes in (range(half.count), range(half.count, result.count))
    )
    return low.shuffle(range(result.count), high)


@pytest.fixture(scope="session", params=_PARAMETERS, ids=lambda target: target.name)
def team(request):
    target = request.param
    if target not in supported_targets():
        if AVX2 not in supported_targets():
            pytest.skip(f"this CPU lacks {target.name}")
        target = replace(target, cpu=AVX2.cpu, features=AVX2.features)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(VectorCode, "call", _spelled_out)
        yield new_team(target, threads=3)
