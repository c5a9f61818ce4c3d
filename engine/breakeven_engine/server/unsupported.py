"""Request fields that would change the answer, and that the engine refuses by name."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from functools import lru_cache

from breakeven_core.errors import RequestError

# From the APIs of OpenAI, vLLM, SGLang, TGI and llama.cpp, with the values that change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "add_generation_prompt": (True,),
    "add_special_tokens": (),
    "best_of": (1,),
    "do_sample": (True,),
    "function_call": ("none",),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "repeat_penalty": (1,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "tfs_z": (1,),
    "typical_p": (1,),
    "verbosity": ("medium",),
}
# These change nothing while they are false, zero or empty.
_OFF_BY_DEFAULT = frozenset(
    """
    allowed_token_ids audio bad_words chat_template chat_template_kwargs continue_final_message
    custom_logit_processor documents dry_multiplier dynatemp_range early_stopping ebnf echo
    enable_thinking functions grammar guided_choice guided_grammar guided_json guided_regex
    include_stop_str_in_output json_schema logits_processors lora_path
    max_new_tokens max_output_tokens messages min_new_tokens min_tokens mirostat n_predict
    no_repeat_ngram_size no_stop_trim prediction prompt prompt_embeds prompt_logprobs reasoning
    reasoning_effort regex return_token_ids return_tokens_as_token_ids stop_regex stop_sequences
    structural_tag structured_outputs suffix system thinking thinking_token_budget tool_choice
    tools top_a top_logprobs top_n_sigma truncate_prompt_tokens use_beam_search
    web_search_options xtc_probability
    """.split()  # noqa: SIM905
)


def refuse_unsupported(given: Mapping[str, object], supported: frozenset[str]) -> None:
    """Any other field is a label, such as `user` or `metadata`, unless it looks like a slip."""
    others: Collection[str] = given.keys() - supported
    for name in sorted(others):
        value = given[name]
        if value not in _NEUTRAL[name] if name in _NEUTRAL else name in _OFF_BY_DEFAULT and value:
            raise RequestError(f"{name} is not supported here: leave it out", param=name)
        known = name in _NEUTRAL or name in _OFF_BY_DEFAULT
        if not known and len(name) < 32 and (meant := _nearest(name, supported)):
            raise RequestError(f"{name} is not a field: did you mean {meant}?", param=name)


@lru_cache(256)
def _nearest(name: str, supported: frozenset[str]) -> str | None:
    return next(iter(get_close_matches(name.lower(), supported, 1, cutoff=0.85)), None)
