"""The layers that architectures share. Each reads its weights from the file, and adds operations to a plan."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np

from prism.errors import ModelError
from prism.kernels.matrix import Matrix
from prism.kernels.operations import Activations, Attend, Formula, Heads, Last, Norm, Rotary, Routing, Vector
from prism.kernels.plan import Plan
from prism.models.hadamard import Basis
from prism.models.hyperparameters import Hyperparameters

MAX_HEAD_SIZE = 1024
MAX_GROUP = 256
MAX_EXPERTS = 4096
MAX_CHOSEN = 64


class Decoder:
    """A decoder-only transformer being described. Tensor names are GGUF's."""

    def __init__(self, hparams: Hyperparameters) -> None:
        self.hparams = hparams
        self.file = hparams.file
        self.plan = Plan()
        blocks = hparams.count("block_count")
        self.layers = blocks - hparams.optional_count("nextn_predict_layers")
        self.width = hparams.count("embedding_length")
        self.epsilon = hparams.amount("attention.layer_norm_rms_epsilon")
        self.basis = Basis(self.file)
        for name in self.file.tensors:  # plain decoding skips the blocks that predict further tokens
            number = name.split(".")[1] if name.startswith("blk.") else ""
            if number.isdecimal() and self.layers <= int(number[:9]) < blocks:
                self.file.used.add(name)
                self.basis.unused.discard(name)

    @cached_property
    def embeddings(self) -> Matrix:
        """The token embeddings, of shape (vocabulary, width)."""
        table = self.file.tensors.get("token_embd.weight")
        return self.file.matrix("token_embd.weight", table.shape[0] if table else 0, self.width)

    @cached_property
    def _output(self) -> tuple[str, Matrix, Vector | None]:
        if not self.has("output"):
            return "token_embd.weight", self.embeddings, None
        rows = self.embeddings.rows
        matrix = self.file.matrix("output.weight", rows, self.width)
        return "output.weight", matrix, self.file.optional_vector("output.bias", rows)

    def has(self, name: str) -> bool:
        """Whether the file has the tensor `<name>.weight`."""
        return f"{name}.weight" in self.file.tensors

    def heads(self, layer: int = 0, suffix: str = "") -> Heads:
        """A layer's attention shape. `suffix` is added to the keys for the head size, as in `key_length_swa`."""
        hparams = self.hparams
        queries = hparams.count("attention.head_count", layer=layer)
        keys = hparams.count("attention.head_count_kv", queries, layer=layer)
        size = hparams.count(f"attention.key_length{suffix}", self.width // queries)
        if queries % keys or queries // keys > MAX_GROUP or size > MAX_HEAD_SIZE:
            raise ModelError(f"{queries} heads of size {size} over {keys} KV heads are not supported")
        if hparams.count(f"attention.value_length{suffix}", size) != size:
            raise ModelError("values of another size than keys are not supported")
        return Heads(queries, keys, size, scale=size**-0.5)

    def embed(self, plan: Plan | None = None) -> Activations:
        """Each token's embedding, in this decoder's plan or in a drafter's."""
        plan = plan or self.plan
        return self.basis.embedded(plan, plan.embed(self.embeddings))

    def norm(self, name: str, x: Activations, run: int | None = None) -> Activations:
        """RMS norm of each row, or of each run of `run` columns in it."""
        return self.plan.rms_norm(x, self.file.vector(f"{name}.weight", run or x.width), self.epsilon)

    def linear(self, name: str, x: Activations, rows: int, plus: Activations | None = None) -> Activations:
        """weight . x + bias + plus, with `rows` outputs. The bias is used if the file has one."""
        return self._fused(name, x, [rows], plus)[0]

    def _fused(
        self, name: str, x: Activations, sizes: Sequence[int], plus: Activations | None = None
    ) -> list[Activations]:
        """The products of several matrices that are stored as one."""
        matrix = self.file.matrix(f"{name}.weight", sum(sizes), x.width)
        bias = self.file.optional_vector(f"{name}.bias", sum(sizes))
        x = self.basis.input_of(self.plan, f"{name}.weight", x, x.width)
        products = []
        for first, rows in zip(accumulate(sizes, initial=0), sizes, strict=False):
            own_bias = None if bias is None else bias[first : first + rows]
            products.append(self.plan.product(matrix.part(first, rows), x, own_bias, plus))
        return products

    def projections(self, block: str, x: Activations, heads: Heads, *, gated: bool = False) -> list[Activations]:
        """Queries, keys and values. If `gated`, each query head is followed by its gate."""
        query_heads = 2 * heads.queries if gated else heads.queries
        sizes = [count * heads.size for count in (query_heads, heads.keys, heads.keys)]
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
        """Causal attention. `normed` norms each query and key head. With `cache_of`, `qkv` holds only the queries."""
        norms = None
        if normed:
            q_norm = self.file.vector(f"{block}.attn_q_norm.weight", heads.size)
            k_norm = q_norm if cache_of else self.file.vector(f"{block}.attn_k_norm.weight", heads.size)
            norms = q_norm, k_norm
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
        """down(gate(ffn_gate . x) * (ffn_up . x)) + plus"""
        both = (self.linear(f"{block}.ffn_{name}{suffix}", x, hidden) for name in ("gate", "up"))
        return self.linear(f"{block}.ffn_down{suffix}", self.plan.pointwise(gate, *both), self.width, plus)

    def _expert_products(
        self, name: str, x: Activations, route: Routing, shape: tuple[int, int], parts: int = 1
    ) -> list[Activations]:
        rows, columns = shape
        count = route.logits.width
        stack = self.file.matrix(f"{name}.weight", count, parts * rows, columns)
        x = self.basis.input_of(self.plan, f"{name}.weight", x, columns)
        products = []
        for part in range(parts):
            matrices = [stack.part((expert * parts + part) * rows, rows) for expert in range(count)]
            products.append(self.plan.expert_product(matrices, x, route))
        return products

    def experts(
        self, block: str, x: Activations, gate: Formula = "silu", *, routed_by: Activations | None = None
    ) -> Activations:
        """A mixture of feed-forward experts. The router reads `routed_by`, or else `x`."""
        hparams = self.hparams
        count = hparams.count("expert_count")
        chosen = hparams.count("expert_used_count")
        if count > MAX_EXPERTS or chosen > min(count, MAX_CHOSEN):
            raise ModelError(f"choosing {chosen} of {count} experts is not supported")
        shape = hparams.count("expert_feed_forward_length"), self.width
        scales: Vector | None = self.file.optional_vector(f"{block}.ffn_down_exps.scale", count)
        if scales is None:
            scales = np.ones(count, np.float32)
        logits = self.linear(f"{block}.ffn_gate_inp", routed_by or x, count)  # (tokens, experts)
        route = self.plan.add(Routing(Activations(1), logits, chosen, scales))
        if self.has(f"{block}.ffn_gate_up_exps"):
            both = self._expert_products(f"{block}.ffn_gate_up_exps", x, route, shape, 2)
        else:
            both = [self._expert_products(f"{block}.ffn_{name}_exps", x, route, shape)[0] for name in ("gate", "up")]
        gated = self.plan.pointwise(gate, *both)  # (tokens, chosen * hidden)
        (results,) = self._expert_products(f"{block}.ffn_down_exps", gated, route, shape[::-1])
        return self.plan.combine(results, route, self.width)

    def project(self, x: Activations, plan: Plan | None = None) -> Activations:
        """Logits from a normed row."""
        plan = plan or self.plan
        name, matrix, bias = self._output
        return plan.product(matrix, self.basis.input_of(plan, name, x, x.width), bias)

    def logits(self, x: Activations) -> Activations:
        """The logits after the last token: the output norm, and then the output matrix."""
        return self.project(self.norm("output_norm", self.plan.last(x)))

    def expose_hidden(self) -> None:
        """Norm every token's last row too, for a drafter."""
        operations = self.plan.operations
        at, last = next((at, op) for at, op in enumerate(operations) if isinstance(op, Last))
        self.plan.hidden = Activations(self.width)
        weight = self.file.vector("output_norm.weight", self.width)
        operations.insert(at, Norm(self.plan.hidden, last.x, weight, self.epsilon))
