from hypothesis import given, settings
from hypothesis import strategies as st

from breakeven_core.protocol import ServedRequest
from breakeven_router.traffic import TrafficLog


def served(number, key_bytes=0):
    return ServedRequest(number, 1, 0, bytes(key_bytes), (), "engine", 0, 0, 0)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 9000) | st.none(), max_size=60))
def test_a_reader_gets_each_request_once_or_sees_the_gap(steps):
    log, added, after = TrafficLog(max_bytes=8000, page_bytes=1500), 0, 0
    for key_bytes in [*steps, None]:
        if key_bytes is not None:
            log.add(served(added := added + 1, key_bytes))
            continue
        more, kept = True, 0
        while more:
            page = log.page(after)
            assert page.first > after
            after, more = page.first + len(page.requests) - 1, page.more
            numbers = [request.prompt_tokens for request in page.requests]
            assert numbers == list(range(page.first, after + 1))
            kept += sum(len(request.keys) for request in page.requests)
        assert after == added
        assert kept <= 8000


def test_a_reader_from_before_a_restart_gets_the_log_from_its_start():
    old, new = TrafficLog(), TrafficLog()
    new.add(served(1))
    page = new.page(after=500)
    assert (page.first, len(page.requests)) == (1, 1)
    assert page.boot_id != old.page(0).boot_id
