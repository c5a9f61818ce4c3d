import pytest

from breakeven_core.ledger import price
from breakeven_core.protocol import CacheLayout
from breakeven_core.shadow_fleet import ShadowFleet
from tests.support.scripted_engine import COST
from tests.support.simulated_fleet import Chats, SimulatedFleet, hit_rates


@pytest.mark.parametrize(
    ("engines", "capacity", "checkpoint_blocks"),
    [(2, 40_000, 0), (8, 2000, 0), (2, 120_000, 100), (8, 6000, 100)],
)
def test_with_caching_off_it_is_within_two_points_of_what_two_routers_get_with_it_on(
    engines, capacity, checkpoint_blocks
):
    layout = CacheLayout("", 16, capacity, checkpoint_blocks)
    shadow, real = hit_rates(layout, engines, Chats(80 + 40 * engines, 0.8 * engines))
    assert 0.3 < real < 0.95
    assert shadow == pytest.approx(real, abs=0.02)


def test_it_predicts_the_decode_time_that_a_shared_prefix_saves():
    layout = CacheLayout("", 16, 100_000)
    chats = Chats(300, 6, turns=1, system_prompts=1, system_tokens=8000)
    fleet = SimulatedFleet(layout, 1, caching=True, shares_decode=True).run(chats)
    shadow, predicted = ShadowFleet(layout), 0
    for time, request in fleet.served:
        hit = shadow.serve(request, time, COST)
        work = price(COST, 1, request.prompt_tokens, request.output_tokens, hit)
        predicted += work.saved_decode_seconds
    assert predicted == pytest.approx(fleet.engines["0"].runner.unread * COST.decode_pair, rel=0.2)
