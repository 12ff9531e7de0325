"""Skip the work after a model's last attention for the rows whose logits nobody wants."""

from dataclasses import replace
from typing import Any

from prism.kernels import operations as ops
from prism.kernels.operations import Activations, inputs
from prism.kernels.plan import Plan

_ROW_BY_ROW = (ops.Norm, ops.Product, ops.Pointwise, ops.Hadamard)


def with_last_hoisted(plan: Plan) -> Plan:
    """A plan with the same logits, which drops the other rows as soon as nothing depends on them."""
    operations = plan.operations
    end, last = next((at, op) for at, op in enumerate(operations) if isinstance(op, ops.Last))
    start = end
    while isinstance(operations[start - 1], _ROW_BY_ROW) and operations[start - 1].out is not plan.hidden:
        start -= 1
    moved = operations[start:end]
    if not any(op.out is last.x for op in moved):
        return plan

    narrowed = {op.out: Activations(op.out.width, last_only=True) for op in moved} | {last.x: last.out}
    hoisted = replace(plan, operations=operations[:start])
    for x in dict.fromkeys(x for op in moved for x in inputs(op) if x not in narrowed):
        narrowed[x] = hoisted.last(x)
    for op in moved:
        fields: dict[str, Any] = {name: narrowed[x] for name, x in vars(op).items() if isinstance(x, Activations)}
        hoisted.add(replace(op, **fields))
    hoisted.operations += operations[end + 1 :]
    return hoisted
