import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from breakeven_core.prompts import Prompter
from breakeven_engine.server.text import Detokenizer, StopStrings, whole_characters_at_end
from breakeven_engine.server.vocabulary import Vocabulary
from tests.support.tokenizer import byte_tokenizer

seeded = settings(derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Prompter(byte_tokenizer(tmp_path_factory.mktemp("bytes"))).tokenizer


def streamed(vocabulary, tokens, context=()):
    detokenizer = Detokenizer(vocabulary.decode, context)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@seeded
@given(st.text())
def test_streamed_text_never_splits_a_character(tokenizer, text):
    vocabulary, tokens = Vocabulary(tokenizer), tokenizer.encode(text).ids
    assert "".join(streamed(vocabulary, tokens)) == text
    assert b"".join(map(vocabulary.bytes_of, tokens)) == text.encode()


@seeded
@given(st.lists(st.integers(0, 271), max_size=30))
def test_any_tokens_stream_to_what_they_decode_to(tokenizer, tokens):
    assert "".join(streamed(Vocabulary(tokenizer), tokens)) == tokenizer.decode(tokens)


def test_sentencepiece_keeps_the_space_between_prompt_and_completion():
    tokenizer = Tokenizer(models.BPE({"▁one": 0, "▁two": 1, "<0xC3>": 2, "<0xA9>": 3}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    vocabulary = Vocabulary(tokenizer)
    assert streamed(vocabulary, [1, 2, 3, 0], context=[0]) == [" two", "", "é", " one", ""]
    context = whole_characters_at_end(vocabulary.decode, [0, 2, 3, 2, 3, 0])
    assert "".join(streamed(vocabulary, [2, 3], context)) == "é"
    assert context == [2, 3, 2, 3, 0]
    assert [vocabulary.name_of(token) for token in (1, 2)] == [" two", "bytes:\\xc3"]


@seeded
@given(
    st.lists(st.text("ab", max_size=1), min_size=1), st.lists(st.text("ab", max_size=4), max_size=3)
)
def test_text_ends_before_the_first_stop_string_to_be_completed(pieces, stops):
    finder, sent, seen = StopStrings(stops), "", ""
    for number, piece in enumerate(pieces, start=1):
        sent += finder.push(piece, last=number == len(pieces))
        seen += piece
        places = [seen.index(stop) for stop in stops if stop and stop in seen]
        assert finder.found == bool(places)
        if places:
            break
    assert sent == seen[: min(places, default=None)]
