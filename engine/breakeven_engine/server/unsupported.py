"""Request fields that would change the answer, and that the engine refuses by name."""

from collections.abc import Mapping
from difflib import get_close_matches
from functools import lru_cache

from breakeven_core.errors import RequestError

# From the APIs of OpenAI, vLLM, SGLang, TGI and llama.cpp, with the values that change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "add_generation_prompt": (True,),
    "add_special_tokens": (),
    "allowed_token_ids": (),
    "best_of": (1,),
    "do_sample": (True,),
    "enable_thinking": (),
    "function_call": ("none",),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "prompt_logprobs": (),
    "reasoning": (),
    "repeat_penalty": (1,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "tfs_z": (1,),
    "thinking": (),
    "thinking_token_budget": (),
    "typical_p": (1,),
    "verbosity": ("medium",),
    "web_search_options": (),
}
# These change nothing while they are false, zero or empty.
_OFF_BY_DEFAULT = frozenset(
    """
    audio bad_words chat_template chat_template_kwargs continue_final_message
    custom_logit_processor documents dry_multiplier dynatemp_range early_stopping ebnf echo
    functions grammar guided_choice guided_grammar guided_json guided_regex
    include_stop_str_in_output json_schema logits_processors lora_path max_new_tokens
    max_output_tokens messages min_new_tokens min_tokens mirostat n_predict no_repeat_ngram_size
    no_stop_trim prompt prompt_embeds reasoning_effort regex return_token_ids
    return_tokens_as_token_ids stop_regex stop_sequences structural_tag structured_outputs suffix
    system tool_choice tools top_a top_logprobs top_n_sigma truncate_prompt_tokens use_beam_search
    xtc_probability
    """.split()  # noqa: SIM905
)


def refuse_unsupported(given: Mapping[str, object], supported: frozenset[str]) -> None:
    """Any other field is a label, such as `user` or `metadata`, unless it looks like a slip."""
    for name in sorted(given.keys() - supported):
        if name in _NEUTRAL or name in _OFF_BY_DEFAULT:
            neutral = given[name] in _NEUTRAL[name] if name in _NEUTRAL else not given[name]
            if not neutral:
                raise RequestError(f"{name} is not supported here: leave it out", param=name)
        elif len(name) < 32 and (meant := _nearest(name, supported)):
            raise RequestError(f"{name} is not a field: did you mean {meant}?", param=name)


@lru_cache(256)
def _nearest(name: str, supported: frozenset[str]) -> str | None:
    return next(iter(get_close_matches(name.lower(), supported, 1, cutoff=0.85)), None)
