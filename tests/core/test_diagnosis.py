from array import array

import pytest

from breakeven_core.diagnosis import LiveDiagnosis
from breakeven_core.protocol import CacheLayout, ServedRequest


@pytest.mark.parametrize("engines", [1, 2])
def test_the_first_miss_after_caching_comes_on_is_laid_to_its_having_been_off(engines):
    diagnosis = LiveDiagnosis()
    diagnosis.model(CacheLayout("", 16, 1000), engines, window=1e9)
    keys = array("Q", range(2, 22, 2)).tobytes()
    for caching, hit in [(True, 0), (False, 0), (True, 0), (True, 160), (True, 0)]:
        diagnosis.serve(ServedRequest(161, 1, hit, keys, (), "", 0, 0, 0, caching), 0)
    misses, one_hit = diagnosis.misses(), 160 / (5 * 161)
    assert misses.caching_off == pytest.approx(2 * one_hit, abs=1e-3)
    assert misses.evicted + misses.other_engine == pytest.approx(one_hit, abs=1e-3)
