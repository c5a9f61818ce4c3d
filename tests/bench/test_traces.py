import gzip
import json

import pytest

from breakeven_bench.traces import Trace, lines
from breakeven_core.errors import ConfigError
from breakeven_core.prompts import Prompter
from tests.support.tokenizer import byte_tokenizer

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Grüße! " * 40}], "max_tokens": 9}
MOONCAKE = {"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]}
# As the first release wrote it. Every later one must read it.
RECORDED = """\
{"breakevenTrace":1,"blockSize":16,"capacityBlocks":99,"checkpointBlocks":0,"replicas":2,"cost":\
{"step":0.01,"prefill_token":1e-5,"prefill_pair":1e-9,"decode_token":1e-5,"decode_pair":1e-8}}
{"time":1798884000.5,"promptTokens":20,"outputTokens":3,"keys":"AgAAAAAAAAA=",\
"flaws":[{"kind":"Timestamp","place":"prompt, line 1","tokens":4}]}
"""


def jsonl(*objects):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in objects).encode()


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (tmp_path / "trace").write_bytes(data)
        read.trace = Trace([tmp_path / "trace"], **options)
        return [(r.time, r.prompt_tokens, r.output_tokens, r.keys.tolist()) for r in read.trace]

    return read


@pytest.mark.parametrize("clean", [jsonl(CHAT, CHAT), jsonl(MOONCAKE, MOONCAKE), RECORDED.encode()])
@pytest.mark.parametrize(
    "saved",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\n\xef\xbb\xbf"),
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: b"\n" + data.replace(b"\n", b" \n\n\t\n"),
        bytes.rstrip,
        gzip.compress,
        lambda data: b"".join(map(gzip.compress, data.splitlines(keepends=True))),
    ],
)
def test_the_way_a_file_was_saved_changes_nothing(read, clean, saved):
    assert read(saved(clean)) == read(clean)


def test_a_recorded_trace_of_version_one_opens(read):
    assert read(RECORDED.encode()) == [(0, 20, 3, [2])]
    assert read.trace.header.replicas == 2


def test_a_batch_line_is_read_as_its_body_and_other_endpoints_are_counted(read):
    embedding = {"custom_id": "2", "url": "/v1/embeddings", "body": {"input": "hi"}}
    bare = read(jsonl(CHAT))
    assert (
        read(jsonl({"custom_id": "1", "url": "/v1/chat/completions", "body": CHAT}, embedding))
        == bare
    )
    assert "1 requests for other endpoints were left out." in read.trace.notes()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "secret', "not one JSON object"),
        (b'["secret"]', "not one JSON object"),
        (b'{"prompt": "secret\xe9"}', "UTF-8"),
        (b'{"prompt": ' + b"[" * 100_000, "not one JSON object"),
        (b'{"prompt": "secret", "max_tokens": NaN}', "no NaN"),
        (b'{"text": "secret"}', "no request"),
        (b'{"messages": "secret"}', "messages must be a list"),
        (b'{"prompt": 7}', "prompt must be"),
        (b'{"prompt": "secret", "max_tokens": "many"}', "max_tokens"),
        (b'{"prompt": "secret", "timestamp": "01/02/2027"}', "timestamp must be"),
        (jsonl({**MOONCAKE, "input_length": -1}), "input_length"),
        (jsonl({**MOONCAKE, "input_length": 32}), "--trace-block-size"),
        (b'{"input_length": 5, "output_length": 5}', "hash_ids"),
        (jsonl(MOONCAKE), "analyze them apart"),
        (b'{"breakevenTrace": 2}', "later version"),
        (RECORDED.splitlines()[1].encode(), "must start with"),
    ],
    ids=range(16),
)
def test_a_bad_line_is_named_by_its_number_and_never_quoted(read, line, cause):
    with pytest.raises(ConfigError, match=f"line 4: .*{cause}") as refusal:
        read(jsonl(CHAT) + b"\r\n" + jsonl(CHAT) + line)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\n\n", "no chat or completion request"),
        (jsonl(CHAT).decode().encode("utf-16"), "line 1: it is not UTF-8"),
        (json.dumps([CHAT], indent=1).encode(), "line 1: each line must be one whole JSON object"),
        (gzip.compress(jsonl(CHAT))[:-9], "damaged or cut short"),
    ],
    ids=range(4),
)
def test_a_file_of_the_wrong_kind_is_named(read, data, cause):
    with pytest.raises(ConfigError, match=cause):
        read(data)


def test_a_line_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_CHARS", 100)
    with pytest.raises(ConfigError, match="line 1: it is over"):
        read(jsonl(CHAT))


@pytest.mark.parametrize(
    "later",
    [
        1798884090,
        1798884090_000,
        1798884090_000_000_000,
        "1798884090",
        "2027-01-02T10:01:30Z",
        "2027-01-02 11:01:30+01:00",
        "2027-01-02T10:01:30",
    ],
)
def test_times_may_be_spelt_in_any_usual_way(read, later):
    times = read(jsonl({**CHAT, "timestamp": 1798884000}, {**CHAT, "timestamp": later}))
    assert times[1][0] == pytest.approx(90, abs=0.001)


def test_late_lines_are_put_in_order_and_a_joined_trace_follows_on(read):
    requests = read(jsonl(*({**MOONCAKE, "timestamp": s * 1000} for s in (9, 5, 3000, 0, 7))))
    assert [time for time, *_ in requests] == [0, 4, 2995, 2995, 3002]


def test_mooncake_blocks_match_only_after_the_same_blocks(read):
    ids = [[1, 2], [1, 3], [3, 2], [2, 1]]
    keys = [keys for *_, keys in read(jsonl(*({**MOONCAKE, "hash_ids": each} for each in ids)))]
    assert keys[0][0] == keys[1][0]
    assert len({key for each in keys for key in each}) == 7


def test_other_models_and_salts_share_no_key(read):
    requests = read(jsonl(CHAT, {**CHAT, "model": "n"}, {**CHAT, "cache_salt": "s"}, CHAT))
    assert len({keys[0] for *_, keys in requests}) == 3


def test_a_reply_is_as_long_as_its_usage_or_else_its_limit(read):
    usage = {"usage": {"completion_tokens": 700}}
    logged = [CHAT, {**CHAT, **usage}, {"request": CHAT, "response": usage}, {"prompt": ["a", "b"]}]
    assert [output for _, _, output, _ in read(jsonl(*logged))] == [9, 700, 700, 256, 256]


def test_a_batch_line_joined_with_its_result_has_that_replys_length(read):
    line = {"body": CHAT, "response": {"body": {"usage": {"completion_tokens": 700}}}}
    assert [output for _, _, output, _ in read(jsonl(line))] == [700]


@pytest.mark.parametrize("gap_seconds", [0.01, 10, 3600])
def test_a_long_log_with_its_newest_request_first_is_refused(read, gap_seconds):
    lines = [{**MOONCAKE, "timestamp": 1000 * gap_seconds * n} for n in range(4200, 0, -1)]
    with pytest.raises(ConfigError, match="newest requests first"):
        read(jsonl(*lines))


def test_the_same_picture_matches_and_another_does_not(read):
    def with_picture(url):
        parts = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": "a" * 99},
        ]
        return {"messages": [{"role": "user", "content": parts}]}

    one, same, other = read(jsonl(*map(with_picture, ["data:1", "data:1", "data:2"])))
    assert one == same != other


def test_a_models_own_tokenizer_replaces_the_estimate(read, tmp_path):
    prompter = Prompter(byte_tokenizer(tmp_path / "model"))
    assert read(jsonl({"prompt": "a" * 400}))[0][1] == 100
    assert read(jsonl(CHAT), prompter=prompter)[0][1] == len(prompter.chat(CHAT).tokens)
