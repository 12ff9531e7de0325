"""The fields of OpenAI, vLLM and llama.cpp that would change a reply, and that a route does not implement."""

from collections.abc import Mapping
from typing import Any

from prism.serve.refusals import Refusal

# Each with the values that change nothing.
_NEUTRAL: dict[str, list[object]] = {
    "adaptive_target": [-1],
    "add_generation_prompt": [True],
    "best_of": [1],
    "include_reasoning": [True],
    "length_penalty": [1],
    "modalities": [["text"], []],
    "moderation": [],
    "n_cmpl": [1],
    "prompt_logprobs": [],
    "reasoning_budget": [-1],
    "reasoning_format": ["auto", "deepseek"],
    "skip_special_tokens": [True],
    "t_max_predict_ms": [-1, 0],
    "tfs_z": [1],
    "thinking_budget_tokens": [-1],
    "tool_choice": ["none", "auto"],
    "top_n_sigma": [-1, 0],
    "typ_p": [1],
    "typical_p": [1],
    "verbosity": ["medium"],
    "web_search_options": [],
}
# These change nothing as long as they are empty, zero or false.
_NEUTRAL_IF_EMPTY = frozenset(
    """add_special_tokens allowed_token_ids audio bad_words chat_template chat_template_kwargs continue_final_message
    documents dry_multiplier dynatemp_range echo enable_thinking function_call functions grammar_lazy grammar_triggers
    guided_choice guided_grammar guided_json guided_regex include_stop_str_in_output json_schema logits_processors
    logprob_token_ids lora max_new_tokens min_new_tokens min_tokens mirostat n_indent n_probs post_sampling_probs
    prompt_embeds reasoning reasoning_effort repetition_detection return_token_ids return_tokens_as_token_ids samplers
    special stop_token_ids structural_tag structured_outputs suffix think thinking thinking_token_budget tools top_a
    top_logprobs truncate_prompt_tokens use_beam_search xtc_probability""".split()  # noqa: SIM905
)


def _changes_the_reply(name: str, value: object) -> bool:
    if value is None:
        return False
    if name in _NEUTRAL:
        return value not in _NEUTRAL[name]
    return name in _NEUTRAL_IF_EMPTY and bool(value)


def check_supported(body: Mapping[str, Any], body_type: type) -> None:
    """Refuse such a field, unless the route's own request type has it."""
    own_fields = getattr(body_type, "__struct_fields__", ())
    for name, value in body.items():
        if name not in own_fields and _changes_the_reply(name, value):
            raise Refusal(400, f"{name} is not supported on this route", name, "unsupported_parameter")
