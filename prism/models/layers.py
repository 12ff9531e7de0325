"""The layers that architectures share. Each reads its settings and weights from the file, and adds steps to a plan."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np

from prism.errors import ModelError
from prism.kernels.matrix import Matrix
from prism.kernels.operations import Activations, Attend, Formula, Heads, Last, Norm, Rotary, Route, Vector
from prism.kernels.plan import Plan
from prism.models.hadamard import Basis
from prism.models.settings import Settings

MAX_HEAD_SIZE = 1024
MAX_GROUP = 256
MAX_EXPERTS = 4096
MAX_CHOSEN = 64


class Decoder:
    """A decoder-only transformer being described. Tensor names are GGUF's."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.file, self.plan = settings, settings.file, Plan()
        blocks = settings.count("block_count")
        self.layers = blocks - settings.optional_count("nextn_predict_layers")
        self.width = settings.count("embedding_length")
        self.epsilon = settings.amount("attention.layer_norm_rms_epsilon")
        self.basis = Basis(self.file)
        for name in self.file.tensors:  # plain decoding skips the blocks that predict further tokens
            if (
                name.startswith("blk.")
                and (number := name.split(".")[1]).isdecimal()
                and self.layers <= int(number[:9]) < blocks
            ):
                self.file.used.add(name)
                self.basis.unused.discard(name)

    @cached_property
    def embeddings(self) -> Matrix:
        table = self.file.tensors.get("token_embd.weight")
        return self.file.matrix("token_embd.weight", table.shape[0] if table else 0, self.width)

    @cached_property
    def _output(self) -> tuple[str, Matrix, Vector | None]:
        if not self.has("output"):
            return "token_embd.weight", self.embeddings, None
        rows = self.embeddings.rows
        return (
            "output.weight",
            self.file.matrix("output.weight", rows, self.width),
            self.file.optional_vector("output.bias", rows),
        )

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self.file.tensors

    def heads(self, layer: int = 0, suffix: str = "") -> Heads:
        settings = self.settings
        queries = settings.count("attention.head_count", layer=layer)
        keys = settings.count("attention.head_count_kv", queries, layer=layer)
        size = settings.count(f"attention.key_length{suffix}", self.width // queries)
        if queries % keys or queries // keys > MAX_GROUP or size > MAX_HEAD_SIZE:
            raise ModelError(f"{queries} heads of size {size} over {keys} KV heads are not supported")
        if settings.count(f"attention.value_length{suffix}", size) != size:
            raise ModelError("values of another size than keys are not supported")
        return Heads(queries, keys, size, scale=size**-0.5)

    def embed(self, plan: Plan | None = None) -> Activations:
        """In this decoder's plan, or in a drafter's."""
        plan = plan or self.plan
        return self.basis.embedded(plan, plan.embed(self.embeddings))

    def norm(self, name: str, x: Activations, run: int | None = None) -> Activations:
        return self.plan.rms_norm(x, self.file.vector(f"{name}.weight", run or x.width), self.epsilon)

    def linear(self, name: str, x: Activations, rows: int, plus: Activations | None = None) -> Activations:
        return self._fused(name, x, [rows], plus)[0]

    def _fused(
        self, name: str, x: Activations, sizes: Sequence[int], plus: Activations | None = None
    ) -> list[Activations]:
        """The products of several matrices that are stored as one."""
        matrix, bias = (
            self.file.matrix(f"{name}.weight", sum(sizes), x.width),
            self.file.optional_vector(f"{name}.bias", sum(sizes)),
        )
        x = self.basis.input_of(self.plan, f"{name}.weight", x, x.width)
        return [
            self.plan.product(matrix.part(first, rows), x, None if bias is None else bias[first : first + rows], plus)
            for first, rows in zip(accumulate(sizes, initial=0), sizes, strict=False)
        ]

    def projections(self, block: str, x: Activations, heads: Heads, *, gated: bool = False) -> list[Activations]:
        """Queries, keys and values. If `gated`, each query head is followed by its gate."""
        sizes = [count * heads.size for count in (heads.queries * (1 + gated), heads.keys, heads.keys)]
        if self.has(f"{block}.attn_qkv"):
            return self._fused(f"{block}.attn_qkv", x, sizes)
        return [self.linear(f"{block}.attn_{name}", x, rows) for name, rows in zip("qkv", sizes, strict=True)]

    def attend(
        self,
        block: str,
        qkv: Sequence[Activations],
        heads: Heads,
        rotary: Rotary,
        *,
        normed: bool,
        cache_of: Attend | None = None,
    ) -> Attend:
        """With `cache_of`, `qkv` holds only the queries."""
        norms = None
        if normed:
            q_norm = self.file.vector(f"{block}.attn_q_norm.weight", heads.size)
            norms = q_norm, q_norm if cache_of else self.file.vector(f"{block}.attn_k_norm.weight", heads.size)
        q, k, v = (qkv[0], None, None) if cache_of else (qkv[0], qkv[1], qkv[2])
        return self.plan.add(Attend(Activations(q.width), q, k, v, heads, rotary, norms, self.epsilon, cache_of))

    def feed_forward(
        self,
        block: str,
        x: Activations,
        hidden: int,
        gate: Formula = "silu",
        *,
        plus: Activations | None = None,
        suffix: str = "",
    ) -> Activations:
        both = (self.linear(f"{block}.ffn_{name}{suffix}", x, hidden) for name in ("gate", "up"))
        return self.linear(f"{block}.ffn_down{suffix}", self.plan.pointwise(gate, *both), self.width, plus)

    def _expert_products(
        self, name: str, x: Activations, route: Route, shape: tuple[int, int], parts: int = 1
    ) -> list[Activations]:
        (rows, columns), count = shape, route.logits.width
        stack = self.file.matrix(f"{name}.weight", count, parts * rows, columns)
        x = self.basis.input_of(self.plan, f"{name}.weight", x, columns)
        return [
            self.plan.expert_product(
                [stack.part((expert * parts + part) * rows, rows) for expert in range(count)], x, route
            )
            for part in range(parts)
        ]

    def experts(
        self, block: str, x: Activations, gate: Formula = "silu", *, routed_by: Activations | None = None
    ) -> Activations:
        settings = self.settings
        count, chosen = settings.count("expert_count"), settings.count("expert_used_count")
        if count > MAX_EXPERTS or chosen > min(count, MAX_CHOSEN):
            raise ModelError(f"choosing {chosen} of {count} experts is not supported")
        shape = settings.count("expert_feed_forward_length"), self.width
        scales: Vector | None = self.file.optional_vector(f"{block}.ffn_down_exps.scale", count)
        logits = self.linear(f"{block}.ffn_gate_inp", routed_by or x, count)
        route = self.plan.add(
            Route(Activations(1), logits, chosen, np.ones(count, np.float32) if scales is None else scales)
        )
        if self.has(f"{block}.ffn_gate_up_exps"):
            both = self._expert_products(f"{block}.ffn_gate_up_exps", x, route, shape, 2)
        else:
            both = [self._expert_products(f"{block}.ffn_{name}_exps", x, route, shape)[0] for name in ("gate", "up")]
        (results,) = self._expert_products(
            f"{block}.ffn_down_exps", self.plan.pointwise(gate, *both), route, shape[::-1]
        )
        return self.plan.combine(results, route, self.width)

    def project(self, x: Activations, plan: Plan | None = None) -> Activations:
        """Logits from a normed row."""
        plan, (name, matrix, bias) = plan or self.plan, self._output
        return plan.product(matrix, self.basis.input_of(plan, name, x, x.width), bias)

    def logits(self, x: Activations) -> Activations:
        return self.project(self.norm("output_norm", self.plan.last(x)))

    def expose_hidden(self) -> None:
        """Norm every token's last row too, for a drafter."""
        operations = self.plan.operations
        at, last = next((at, op) for at, op in enumerate(operations) if isinstance(op, Last))
        self.plan.hidden = Activations(self.width)
        operations.insert(
            at, Norm(self.plan.hidden, last.x, self.file.vector("output_norm.weight", self.width), self.epsilon)
        )
