"""What can guess a model's next tokens: its prediction block, Gemma 4's assistant, or a smaller model."""

from dataclasses import dataclass
from typing import Literal

from prism.errors import ModelError
from prism.kernels.plan import Plan
from prism.models import gemma4_assistant, qwen35
from prism.models.hyperparameters import Hyperparameters
from prism.models.layers import Decoder
from prism.models.registry import describe, refuse_unused
from prism.weights.file import ModelFile


@dataclass(frozen=True)
class Drafter:
    """A small plan that guesses the model's next tokens."""

    kind: Literal["mtp", "draft"]
    """"mtp" for a multi-token prediction block, and "draft" for a separate model."""
    plan: Plan
    """Its forward pass."""
    has_cache: bool = True
    """Whether it has a KV cache of its own. Without one, it reads the model's and stays at one position."""


def _check_vocabulary(model: ModelFile, draft: ModelFile) -> None:
    """Refuse a drafter whose tokens are not the model's. Either may have more padding at its end."""
    ours, theirs = (file.value("tokenizer.ggml.tokens", list) for file in (model, draft))
    for index, (one, other) in enumerate(zip(ours, theirs, strict=False)):
        if one != other:
            raise ModelError(f"its vocabulary is not the model's: token {index} is {other[:40]!r}, not {one[:40]!r}")


def prediction_block(model: Decoder, file: ModelFile) -> Drafter:
    """The block in `file`, which is the model's own file or another."""
    architecture = file.value("general.architecture", str)
    for name in (model.hparams.prefix, architecture):
        if name not in ("qwen35", "qwen35moe"):
            raise ModelError(f"multi-token prediction is for Qwen 3.5 and Bonsai 2.5, not for {name[:80]}")
    block = Decoder(Hyperparameters(file, architecture))
    if not block.has(f"blk.{block.layers}.nextn.eh_proj"):
        raise ModelError("it has no multi-token prediction block")
    if block.width != model.width:
        raise ModelError(f"its prediction block has the width {block.width}, but the model has {model.width}")
    _check_vocabulary(model.file, file)
    qwen35.describe_prediction(block, model)
    model.expose_hidden()
    return Drafter("mtp", block.plan)


def draft_model(model: Decoder, file: ModelFile) -> Drafter:
    """The drafter in `file`, which is Gemma 4's assistant or any model with the same vocabulary."""
    _check_vocabulary(model.file, file)
    if file.value("general.architecture", str) != gemma4_assistant.ARCHITECTURE:
        return Drafter("draft", describe(file).plan)
    assistant = Decoder(Hyperparameters(file, gemma4_assistant.ARCHITECTURE))
    gemma4_assistant.describe(assistant, model)
    refuse_unused(file, gemma4_assistant.ARCHITECTURE)
    model.expose_hidden()
    return Drafter("draft", assistant.plan, has_cache=False)
