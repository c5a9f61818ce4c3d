"""Each planted fault is named, with its place, and sound traffic raises none."""

import json
import uuid
from datetime import datetime, timedelta
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from breakeven_core.diagnosis import Diagnosis, Hits
from breakeven_core.flaws import FlawFinder

WORDS = ["seat", "fare", "flight", "cabin", "refund", "bag", "gate", "the", "a", "of", "may", "to"]


def prose(random, sentences):
    return " ".join(" ".join(random.choices(WORDS, k=12)) + "." for _ in range(sentences))


def message(role, content):
    return {"role": role, "content": content}


def shuffled(random, items):
    return random.sample(items, len(items))


def clock(seconds, form):
    return (datetime(2027, 1, 31, 23, 50) + timedelta(seconds=seconds)).strftime(form)


FIXED = Random(0)
RULES = f"You are an agent.\nThe policy is from 2024-05-15 15:00.\n{prose(FIXED, 20)}"
CHUNKS = [prose(FIXED, 3) for _ in range(8)]
EXAMPLES = [
    [message("user", prose(FIXED, 1)), message("assistant", prose(FIXED, 1))] for _ in range(8)
]
TOOLS = [
    {"name": f"tool_{word}", "description": prose(FIXED, 2), "strict": True} for word in WORDS[:8]
]


def traffic(plant, seed=1):
    """Twenty interleaved conversations of five turns, with tool results that are full of ids."""
    random = Random(seed)
    histories = [[] for _ in range(20)]
    for number in range(100):
        history = histories[number % 20]
        history.append(message("user", f"My id is u{random.getrandbits(24)}. {prose(random, 2)}"))
        planted = {"system": RULES, "tools": TOOLS, "before": []}
        planted |= plant(random, number * 7, number % 20)
        messages = [message("system", planted["system"]), *planted["before"], *history]
        yield {"messages": messages, "tools": planted["tools"]}
        rows = [{"flight": f"AB{random.randrange(999)}", "status": "on time"} for _ in range(12)]
        history.append(message("tool", json.dumps(rows, indent=1)))


def faults_in(bodies, finder=None):
    finder, diagnosis = finder or FlawFinder(), Diagnosis()
    for body in bodies:
        size = len(json.dumps(body))
        diagnosis.add(size, Hits(0, 0, 0, 0), finder.inspect(body, "", size), "evicted")
    return diagnosis.misses().faults


def system(make):
    return lambda *drawn: {"system": make(*drawn)}


PLANTED = {
    "iso time": (
        system(lambda r, t, c: RULES.replace("2024-05-15 15:00", clock(t, "%Y-%m-%dT%H:%M:%SZ"))),
        ("Timestamp", "messages[0], line 2"),
    ),
    "time in words, by the minute": (
        system(lambda r, t, c: clock(t, "It is %A, %B %d, %I:%M %p.\n") + RULES),
        ("Timestamp", "messages[0], line 1"),
    ),
    "unix time in a text with no full stop": (
        system(lambda r, t, c: f"now={1801439400 + t} " + " ".join(RULES.replace(".", "").split())),
        ("Timestamp", "messages[0], line 1"),
    ),
    "time in a tool": (
        lambda r, t, c: {"tools": [TOOLS[0], {"name": clock(t, "as of %H:%M:%S")}, *TOOLS[1:]]},
        ("Timestamp", "tools[1]"),
    ),
    "uuid": (
        system(lambda r, t, c: f"Request {uuid.UUID(int=r.getrandbits(128))}\n{RULES}"),
        ("Identifier", "messages[0], line 1"),
    ),
    "session id beside a fixed date": (
        system(lambda r, t, c: RULES.replace("15:00", f"15:00, session s_{c * 7919}")),
        ("Identifier", "messages[0], line 2"),
    ),
    "tools": (lambda r, t, c: {"tools": shuffled(r, TOOLS)}, ("ReorderedTools", "tools")),
    "fields of tools": (
        lambda r, t, c: {"tools": [dict(shuffled(r, [*tool.items()])) for tool in TOOLS]},
        ("ReorderedTools", "tools"),
    ),
    "examples": (
        lambda r, t, c: {"before": [turn for pair in shuffled(r, EXAMPLES) for turn in pair]},
        ("ReorderedExamples", "messages[1]"),
    ),
    "numbered chunks": (
        system(
            lambda r, t, c: "\n".join(
                [RULES, *(f"[{n}] {chunk}" for n, chunk in enumerate(shuffled(r, CHUNKS)))]
            )
        ),
        ("ReorderedChunks", "messages[0], line 4"),
    ),
    "trailing spaces": (
        system(lambda r, t, c: RULES.replace("15:00.", "15:00." + " " * r.randrange(30))),
        ("Whitespace", "messages[0], line 2"),
    ),
    "line ends": (
        system(lambda r, t, c: RULES.replace("\n", r.choice(["\n", "\r\n", " "]))),
        ("Whitespace", "messages[0], line 1"),
    ),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_named_with_its_place_and_nothing_else_is(name):
    plant, expected = PLANTED[name]
    assert [(fault.kind, fault.place) for fault in faults_in(traffic(plant))] == [expected]


@pytest.mark.parametrize("seed", range(3))
def test_sound_conversations_raise_no_fault(seed):
    assert faults_in(traffic(lambda *_: {}, seed)) == []


def test_a_timestamp_at_the_end_is_no_fault():
    prompts = [{"prompt": f"{RULES}\nIt is {clock(n, '%H:%M:%S')}."} for n in range(50)]
    assert faults_in(prompts) == []


def test_other_numbers_in_the_same_table_are_no_fault():
    random = Random(0)
    row = "Seat {} is free\nand in the cabin\n".format
    tables = ["".join(row(random.randrange(999)) for _ in range(99)) for _ in range(30)]
    assert faults_in({"prompt": table} for table in tables) == []
    stamped = [{"prompt": f"Order {n}\n{RULES}\n{table}"} for n, table in enumerate(tables)]
    assert [fault.kind for fault in faults_in(stamped)] == ["Identifier"]


def test_the_loss_is_what_follows_the_fault():
    before, after = prose(Random(1), 30), prose(Random(2), 90)
    [fault] = faults_in({"prompt": f"{before}\nTicket {n}.\n{after}"} for n in range(200))
    assert fault.lost == pytest.approx(0.75, abs=0.02)


def test_two_faults_in_one_prompt_are_both_named():
    def plant(random, seconds, _):
        return {"tools": shuffled(random, TOOLS[:3]), "system": clock(seconds, "%X. ") + RULES}

    assert {fault.kind for fault in faults_in(traffic(plant))} == {"Timestamp", "ReorderedTools"}


def test_another_tenants_prompt_is_not_taken_for_a_fault():
    finder, body = FlawFinder(), {"prompt": RULES}
    found = [finder.inspect(body, salt, 500) for salt in ("red", "blue", "blue")]
    assert [[(flaw.kind, flaw.tokens) for flaw in flaws] for flaws in found] == [
        [],
        [("OtherTenant", 500)],
        [],
    ]


def test_a_small_memory_stays_small_and_still_finds_the_fault():
    finder = FlawFinder(memory=1 << 20)
    [fault] = faults_in(traffic(PLANTED["uuid"][0]), finder)
    assert fault.kind == "Identifier"
    assert len(finder._young.outlines) + len(finder._old.outlines) < 12_000


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.sampled_from([*CHUNKS[:3], "\n", " ", "7", "日本", "\0", ""])), max_size=8)
)
def test_no_text_loses_more_than_its_length(prompts):
    finder = FlawFinder()
    for pieces in prompts:
        messages = [message("user", piece) for piece in pieces] or [message("user", None)]
        for body in ({"prompt": "".join(pieces)}, {"messages": messages}):
            flaws = finder.inspect(body, str(len(pieces) % 2), 1000)
            assert 0 <= sum(flaw.tokens for flaw in flaws) <= 1002


@pytest.mark.parametrize("form", ["%Y年%m月%d日 %H:%M:%S", "%H时%M分%S秒"])
def test_a_timestamp_is_found_in_a_language_with_no_spaces(form):
    rules = "".join(chr(0x4E00 + n) + "。" * (n % 20 == 19) for n in range(600))
    finder = FlawFinder()
    for seconds in (0, 61):
        body = {"prompt": f"当前时间是{clock(seconds, form)}。{rules}"}
        flaws = finder.inspect(body, "", 600)
    assert [(flaw.kind, flaw.place) for flaw in flaws] == [("Timestamp", "prompt, line 1")]
    assert flaws[0].tokens > 550
