"""A loaded model: everything that the loader builds once and each actor inherits."""

import os
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

from llguidance import LLTokenizer

from prism.errors import ContextOverflow, ModelError, RejectedInput
from prism.generation.cache import TokenCache
from prism.generation.drafting import DraftRunner
from prism.generation.enforcer import vocabulary_for_grammars
from prism.generation.preparation import PreparedModel, SpeculationSetup
from prism.generation.sequence import CacheMemory, PassRunner
from prism.kernels.arena import Arena
from prism.kernels.cpu.sampling import Scores
from prism.kernels.device import Device
from prism.kernels.program import Program
from prism.models.registry import ModelDescription
from prism.options.sampling import Sampling
from prism.text.template import ChatTemplate
from prism.text.tokenizer import Tokenizer
from prism.weights.file import ModelFile


@dataclass(frozen=True)
class LoadedModel:
    """A model that is ready to run. Get one from `load_model`.

    Its fields never change. `program` and `scores` own working memory, of which each fork gets its own copy.
    """

    description: ModelDescription
    """Its architecture and its forward pass."""
    device: Device
    """Where it runs."""
    program: Program
    """Its passes on that device."""
    arena: Arena
    """The addresses of every sequence's cache."""
    scores: Scores
    """The buffer and the kernels that samplers use."""
    tokenizer: Tokenizer
    """Turns text into its tokens and back."""
    template: ChatTemplate
    """The chat template for conversations without tools."""
    tool_template: ChatTemplate
    """The chat template for conversations with tools, which for most models is the same one."""
    sampling: Sampling
    """The sampling defaults that the file carries."""
    speculation: SpeculationSetup
    """Where its guesses come from."""
    context: int
    """The most positions in a sequence."""
    room: int
    """The most tokens in a prompt and its reply: `context`, or fewer if the memory budget holds fewer."""
    fingerprint: str
    """The SHA-256 of the file."""
    file_bytes: int
    """The size of the file."""
    quant: str
    """The tensor type that most of the weights have."""

    @property
    def vocabulary(self) -> int:
        """The number of logits, which bounds token ids."""
        return self.description.plan.logits.width

    @cached_property
    def grammar_vocabulary(self) -> LLTokenizer:
        """The tokens as llguidance indexes them. That is slow, so it waits until a call has a constraint."""
        return vocabulary_for_grammars(self.tokenizer)

    def new_cache(self, memory: CacheMemory, runner: PassRunner) -> TokenCache:
        """A cache for one sequence at a time."""
        drafter = self.speculation.drafter
        draft_runner = DraftRunner(self.program, memory, runner, has_cache=drafter.has_cache) if drafter else None
        return TokenCache(memory, runner, draft_runner)

    def check_ids(self, tokens: Iterable[int], option: str | None = None) -> None:
        """Raise `RejectedInput`, naming `option`, if a token id is outside the vocabulary."""
        vocabulary = self.vocabulary
        for token in tokens:
            if not 0 <= token < vocabulary:
                raise RejectedInput(f"token id {token} is outside the vocabulary of {vocabulary}", option)

    def overflow(self, prompt_tokens: int, *, is_exact: bool = True) -> ContextOverflow:
        """The error for a prompt that is longer than `room`."""
        limited_by = "context" if self.room == self.context else "memory budget"
        return ContextOverflow(prompt_tokens, self.room, is_exact, limited_by)


def _commonest_type(file: ModelFile) -> str:
    weights: Counter[str] = Counter()
    for tensor in file.tensors.values():
        weights[tensor.format.name] += tensor.size // tensor.format.block_bytes * tensor.format.block_weights
    return weights.most_common(1)[0][0]


def _read_file(prepared: PreparedModel, context: int, arena: Arena, chat_template: str | None) -> tuple[Tokenizer, str]:
    """Load the program's weights while the tokenizer is built and the file is hashed. Gives those two."""
    device = prepared.device
    if device.loads_in_fork:
        prepared.program.load(context, arena)
    with ThreadPoolExecutor(min(2, device.team.threads)) as pool:
        loading = None if device.loads_in_fork else pool.submit(prepared.program.load, context, arena)
        hashing = pool.submit(prepared.file.sha256)
        tokenizer = Tokenizer(prepared.file, chat_template)
        if loading:
            loading.result()
        fingerprint = hashing.result()
    prepared.file.check_unchanged()
    return tokenizer, fingerprint


def _templates(file: ModelFile, tokenizer: Tokenizer, chat_template: str | None) -> tuple[ChatTemplate, ChatTemplate]:
    """The templates for conversations without tools and with them."""
    template = ChatTemplate(chat_template or file.get("tokenizer.chat_template", str), tokenizer)
    tool_source = file.get("tokenizer.chat_template.tool_use", str)  # Hermes keeps the two apart
    if tool_source and not chat_template:
        return template, ChatTemplate(tool_source, tokenizer)
    return template, template


def load_model(
    prepared: PreparedModel, context: int, memory: int, arena_file: int, chat_template: str | None = None
) -> LoadedModel:
    """Read the weights and compile the kernels. Afterwards the files may be closed, and no thread is left running.

    `memory` is the budget in bytes. `arena_file` is the descriptor of the shared memory for caches, which is given its
    length here. `chat_template` replaces the templates that the file carries.
    """
    shape = prepared.shape_within(memory)
    room = min(context, prepared.context_within(memory))  # before loading, which may find that the weights take less
    try:
        os.ftruncate(arena_file, shape.arena_bytes)
        arena = Arena(shape, arena_file)
    except OSError as error:
        raise ModelError(f"no shared memory could be had for its cache, so lower `memory`: {error.strerror}") from None
    tokenizer, fingerprint = _read_file(prepared, context, arena, chat_template)
    template, tool_template = _templates(prepared.file, tokenizer, chat_template)
    return LoadedModel(
        description=prepared.description,
        device=prepared.device,
        program=prepared.program,
        arena=arena,
        scores=Scores(prepared.device.team, prepared.description.plan.logits.width),
        tokenizer=tokenizer,
        template=template,
        tool_template=tool_template,
        sampling=prepared.sampling,
        speculation=prepared.speculation,
        context=context,
        room=room,
        fingerprint=fingerprint,
        file_bytes=prepared.file.size,
        quant=_commonest_type(prepared.file),
    )
