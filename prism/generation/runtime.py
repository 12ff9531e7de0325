"""A loaded model: everything that the loader builds once and each actor inherits."""

from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property

from llguidance import LLTokenizer

from prism.errors import ContextOverflow, ModelError, RejectedInput
from prism.generation.drafting import Follower
from prism.generation.enforcer import vocabulary_for_grammars
from prism.kernels.cpu.compiler import Compiler
from prism.kernels.cpu.machine import usable_cores
from prism.kernels.cpu.program import CpuProgram
from prism.kernels.cpu.sampling import Scores
from prism.kernels.cpu.targets import choose_target
from prism.kernels.cpu.team import Team
from prism.kernels.cuda.driver import Gpu, choose_gpu
from prism.kernels.cuda.lowering import check_supported
from prism.kernels.cuda.program import CudaProgram
from prism.kernels.memory import round_up
from prism.kernels.plan import CACHE_BLOCK, Plan, Program
from prism.models.drafters import Drafter, draft_model, prediction_block
from prism.models.registry import describe
from prism.options.sampling import SAMPLING_OPTIONS, Sampling
from prism.options.supervisor import DeviceChoice, SupervisorConfig
from prism.options.values import checked
from prism.storage import cache_root
from prism.text.template import ChatTemplate
from prism.text.tokenizer import Tokenizer, check_tokenizer
from prism.weights.file import ModelFile
from prism.weights.locate import naming

MOST_SNAPSHOTS = 4


def _sampling_defaults(file: ModelFile) -> Sampling:
    keys = {name: f"general.sampling.{option.gguf}" for name, option in SAMPLING_OPTIONS.items() if option.gguf}
    stored = {name: file.metadata.get(key) for name, key in keys.items()}
    if isinstance(stored["top_k"], int):
        stored["top_k"] = max(0, stored["top_k"])  # some files say -1 for no cut
    # The file keeps float32, whose 0.95 would show as 0.949999988.
    stored = {name: float(f"{value:.6g}") if isinstance(value, float) else value for name, value in stored.items()}
    try:
        return checked(stored, Sampling)
    except RejectedInput as error:
        raise ModelError(f"its sampling defaults are not valid: {error}") from None


def _gpu_for(device: DeviceChoice, plan: Plan) -> Gpu | None:
    if device == "cpu":
        return None
    try:
        gpu = choose_gpu()
        check_supported(plan)
        return gpu
    except ModelError:
        if device == "auto":
            return None
        raise


class Runtime:
    """Construction checks the file and is quick. `load` does the heavy work."""

    def __init__(self, file: ModelFile, config: SupervisorConfig, other: ModelFile | None = None) -> None:
        """`other` is the file that `config` names as `draft` or `mtp_from`."""
        self._file, self.config = file, config
        threads, cache = config.threads or usable_cores(), cache_root(config.cache_dir)
        device, kv_cache = config.device, config.kv_cache
        self.model = describe(file)
        check_tokenizer(file, self.model.plan.logits.width)
        self.sampling = _sampling_defaults(file)
        self.team = Team(Compiler(choose_target(), cache / "kernels"), threads)
        asks_for_guesses = config.speculation in ("lookup", "mtp") or other is not None or config.mtp_fixed
        cpu_option = "speculation" if asks_for_guesses else "kv_cache" if kv_cache != "f16" else None
        if cpu_option and device == "cuda":
            raise RejectedInput(f"this {cpu_option} runs only on the CPU", cpu_option)
        plan = self.model.plan
        self.gpu = None if cpu_option else _gpu_for(device, plan)
        self.drafter = None if self.gpu else self._drafter(other)
        self.looks_up = not self.gpu and config.speculation in ("auto", "lookup") and not config.mtp_fixed
        self.follower: Follower | None = None
        self.program: Program
        if self.gpu:
            self.program = CudaProgram(plan, self.gpu, threads, cache / "kernels")
        else:
            checks, drafter = config.speculation != "off", self.drafter
            self.program = program = CpuProgram(
                plan, self.team, checks=checks, drafter=drafter.plan if drafter else None, int8_cache=kv_cache == "q8"
            )
            if drafter and program.drafter:
                self.follower = Follower(program, program.drafter, has_cache=drafter.has_cache)
        self.vocabulary = plan.logits.width

    def _drafter(self, other: ModelFile | None) -> Drafter | None:
        settings, decoder = self.config, self.model.decoder
        if other:
            with naming(f"draft {settings.draft}" if settings.draft else f"mtp_from {settings.mtp_from}"):
                return (draft_model if settings.draft else prediction_block)(decoder, other)
        if settings.speculation == "mtp" or settings.mtp_fixed:
            return prediction_block(decoder, self._file)
        if settings.speculation == "auto":
            with suppress(ModelError):  # most models have none
                return prediction_block(decoder, self._file)
        return None

    @property
    def guesses_from(self) -> list[str]:
        return ["lookup"] * self.looks_up + ([self.drafter.kind] if self.drafter else [])

    @property
    def quant(self) -> str:
        weights: Counter[str] = Counter()
        for tensor in self._file.tensors.values():
            weights[tensor.format.name] += tensor.size // tensor.format.block_bytes * tensor.format.block_weights
        return weights.most_common(1)[0][0]

    @cached_property
    def grammar_vocabulary(self) -> LLTokenizer:
        """It takes a third of a second for 150,000 tokens, so it waits until a call has a constraint."""
        return vocabulary_for_grammars(self.tokenizer)

    def check_ids(self, tokens: Iterable[int], option: str | None = None) -> None:
        for token in tokens:
            if not 0 <= token < self.vocabulary:
                raise RejectedInput(f"token id {token} is outside the vocabulary of {self.vocabulary}", option)

    def overflow(self, prompt_tokens: int, *, is_exact: bool = True) -> ContextOverflow:
        """The error for a prompt that is longer than `room`."""
        limited_by = "context" if self.room == self.context else "memory budget"
        return ContextOverflow(prompt_tokens, self.room, is_exact, limited_by)

    def snapshots_within(self, memory: int) -> int:
        """How many snapshots of a recurrent state a session keeps. Its states get half of the room at most."""
        states = (memory - self.program.weight_bytes) // 2 // max(1, self.program.state_bytes)
        return max(0, min(MOST_SNAPSHOTS, states - 1))

    def context_within(self, memory: int) -> int:
        """The longest context whose cache fits `memory` beside the weights and the states."""
        program = self.program
        states = round_up((1 + self.snapshots_within(memory)) * program.state_bytes, program.block_bytes)
        if (blocks := (memory - program.weight_bytes - states) // program.block_bytes) < 1:
            needed = (program.weight_bytes + states + program.block_bytes) / 2**20
            raise ModelError(
                f"it needs at least {needed:.1f} MiB of memory, but the budget is {memory / 2**20:.1f} MiB"
            )
        return min(blocks * CACHE_BLOCK, self.model.longest_context)

    def load(self, context: int, chat_template: str | None = None, memory: int | None = None) -> None:
        """`chat_template` replaces the templates that the file carries. `memory` is the budget, if there is one."""
        self.context = context
        self.room = context if memory is None else min(context, self.context_within(memory))  # for a prompt and reply
        if self.gpu:  # this forks, so no other thread may be running
            self.program.load(context)
        with ThreadPoolExecutor(min(2, self.team.threads)) as pool:
            jobs = [] if self.gpu else [pool.submit(self.program.load, context)]
            fingerprint = pool.submit(self._file.sha256)
            self.tokenizer = Tokenizer(self._file, chat_template)
            for job in jobs:
                job.result()
            self.fingerprint = fingerprint.result()
        self._file.check_unchanged()
        source = chat_template or self._file.get("tokenizer.chat_template", str)
        self.template = self.tool_template = ChatTemplate(source, self.tokenizer)
        tool_source = self._file.get("tokenizer.chat_template.tool_use", str)  # Hermes keeps the two apart
        if tool_source and not chat_template:
            self.tool_template = ChatTemplate(tool_source, self.tokenizer)
        self.scores = Scores(self.team, self.vocabulary, single_threaded=bool(self.gpu))
