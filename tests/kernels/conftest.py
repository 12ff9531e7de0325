from dataclasses import replace

import pytest

from prism.kernels.cpu.targets import AVX2, AVX512, TARGETS, VectorCode, supported_targets
from tests.support.reference import new_team

# Without AVX-512, its tiles, layouts and unsigned weights still run: each wide instruction becomes two of AVX2's.
_STAND_IN = replace(AVX512, cpu=AVX2.cpu, features=AVX2.features, byte_quads="")
_HALF_AS_WIDE = {AVX512.shuffle: AVX2.shuffle, AVX512.byte_pairs: AVX2.byte_pairs}
_call = VectorCode.call


def _call_in_halves(code, name, result, *arguments):
    if code.target is not _STAND_IN or name not in _HALF_AS_WIDE:
        return _call(code, name, result, *arguments)
    half = type(result)(result.element, result.count // 2)
    low, high = (
        _call(code, _HALF_AS_WIDE[name], half, *(value.shuffle(range(first, first + 32)) for value in arguments))
        for first in (0, 32)
    )
    return low.shuffle(range(result.count), high)


@pytest.fixture(scope="session", params=TARGETS, ids=lambda target: target.name)
def team(request):
    target = request.param if request.param in supported_targets() else _STAND_IN
    if target is _STAND_IN and AVX2 not in supported_targets():
        pytest.skip(f"this CPU lacks {request.param.name}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(VectorCode, "call", _call_in_halves)
        yield new_team(target, threads=3)
