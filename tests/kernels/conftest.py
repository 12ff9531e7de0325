from dataclasses import replace

import pytest
from llvmlite import ir

from prism.kernels.cpu.targets import AVX2, AVX512, AVX_VNNI, TARGETS, VectorCode, supported_targets
from prism.kernels.emit import I8, I16, I32, Value
from tests.support.reference import new_team

# Where the CPU lacks a target, its tiles and layouts still run on AVX2, with the missing instructions spelled out.
_call = VectorCode.call
_PARAMETERS = [
    pytest.param(target, marks=[pytest.mark.slow] * (target not in supported_targets())) for target in TARGETS
]


def _byte_quads(total, unsigned, signed):
    products = unsigned.to(I32, signed=False) * signed.to(I32)
    return sum((products.shuffle(range(first, products.lanes, 4)) for first in range(4)), total)


def _high_words(left, right):
    return (left.to(I32, signed=False) * right.to(I32, signed=False)).shifted_down(16).to(I16)


def _picked(table, indices):
    result = table
    for lane in range(indices.lanes):
        result = result.new(table.code.builder.insert_element(result.ir, table.lane(indices.lane(lane)).ir, I32(lane)))
    return result


_MEANINGS = {
    AVX512.byte_quads: _byte_quads,
    AVX_VNNI.byte_quads: _byte_quads,
    AVX512.high_words: _high_words,
    AVX512.permute: lambda table, indices: _picked(table, indices & 31),
    AVX512.shuffle: lambda table, indices: _picked(table, indices & 15 | table.code.constant(I8, range(64)) & 48),
}


def _spelled_out(code, name, result, *arguments):
    """A missing instruction becomes a function of the same module, since inlining it would compile very slowly."""
    if code.target in TARGETS or name not in _MEANINGS:
        return _call(code, name, result, *arguments)
    own_name = name.replace(".", "_")
    if own_name not in code.module.globals:
        function = ir.Function(code.module, ir.FunctionType(result, [one.ir.type for one in arguments]), own_name)
        function.linkage = "internal"
        function.attributes.add("noinline")
        function.attributes.add("nounwind")
        caller, code.builder = code.builder, ir.IRBuilder(function.append_basic_block())
        code.builder.ret(_MEANINGS[name](*(Value(code, one) for one in function.args)).ir)
        code.builder = caller
    return _call(code, own_name, result, *arguments)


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
