"""A model folder with a tokenizer and no weights, which is all that a router needs."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEMPLATE = """\
{% if tools %}<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}{% for call in message.tool_calls or [] %}{{ call.function | tojson }}\
{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def byte_tokenizer(folder):
    """One token per byte, whose id is the byte for printable ASCII, and a ChatML template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    printable = [symbol for symbol in alphabet if ord(symbol) < 127]
    others = [symbol for symbol in alphabet if ord(symbol) >= 127]
    symbols = [*others[: ord("!")], *printable, *others[ord("!") :]]
    tokenizer = Tokenizer(models.BPE({symbol: id for id, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return save_tokenizer(tokenizer, folder)


def save_tokenizer(tokenizer, folder, template=TEMPLATE):
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text("{}")
    return folder
