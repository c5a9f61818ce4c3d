from random import Random
from unittest.mock import Mock

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers

from breakeven_core.segments import SegmentEncoder

PIECES = ["<s>", "<e>", "<", "s>", "a", "b", "ab", " ", "  ", "\n", "é", "e\u0301"]
FAMILIES = {
    "byte level": (normalizers.NFC(), pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "metaspace": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "prepend": (
        normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
        None,
    ),
}


def trained(family, added):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.pre_tokenizer = FAMILIES[family]
    corpus = [one + other for one in PIECES for other in PIECES]
    tokenizer.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=60, show_progress=False))
    tokenizer.add_tokens(added)
    return tokenizer


def mark(content, **flags):
    return AddedToken(content, **{"normalized": False, **flags})


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "odd_one",
    [
        mark("<e>"),
        mark("<e>", lstrip=True),
        mark("<e>", rstrip=True),
        mark("<e>", single_word=True),
        mark("<e>", normalized=True),
        mark("ab", single_word=True),
        mark("a<"),
        mark("\n<s>a"),
        mark("<s>a", lstrip=True),
    ],
    ids=repr,
)
def test_the_ids_are_those_of_the_whole_text(family, odd_one):
    tokenizer = trained(family, [mark("<s>"), odd_one])
    encoder = SegmentEncoder(tokenizer, "<s> <e>", memory=5000)

    random = Random(0)
    for _ in range(1000):
        text = "".join(random.choices(PIECES, k=random.randrange(12)))
        whole = tokenizer.encode(text, add_special_tokens=False).ids
        assert list(encoder.encode(text, "")) == whole, text


def texts_tokenized(turns, **limits):
    spy = Mock(wraps=trained("byte level", [mark("<s>")]))
    encoder = SegmentEncoder(spy, "<s>", **limits)
    for text, salt in turns:
        encoder.encode(text, salt)
    return spy.encode_batch_fast.call_args.args[0]


def test_a_new_turn_costs_only_its_own_text():
    assert texts_tokenized([("<s>a<s>b", ""), ("<s>a<s>b<s>ab", "")]) == ["<s>ab"]


def test_nothing_is_shared_between_salts():
    assert "<s>a" in texts_tokenized([("<s>a", "red"), ("<s>a", "blue")])


def test_old_segments_make_room_for_new_ones():
    turns = [("<s>" + "a" * length, "") for length in [*range(50), 0]]
    assert texts_tokenized(turns, memory=5000) == ["<s>"]
