"""Pools too large to start here, as the sizer sees them."""

import types

import pytest

from workers.maps import sizing


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(sizing, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def sizer_for(workers, total, fixed=None):
    sizer = sizing.Sizer(lambda: (workers, 0.008), {}, None, fixed, None)
    sizer.begin(total)
    return sizer


def test_a_large_pool_gets_few_single_items_unless_they_turn_out_long(clock):
    quick, slow = sizer_for(10_000, 10**7), sizer_for(10_000, 10**7)
    assert quick.window < 1000 and sizer_for(10_000, 10**7, fixed=1).window >= 10_000
    for _ in range(20):
        quick.measured(1, 0.1, 10)
    assert quick.window >= 10_000
    clock.now += 5
    assert slow.window >= 10_000


@pytest.mark.parametrize("workers", [500, 4000, 30_000])
def test_no_pool_gets_more_batches_than_its_driver_can_deal_with(clock, workers):
    """Each worker has a minute of work, in which a driver can deal with about 200,000 batches."""
    left, batches = 600 * workers, 0
    sizer = sizer_for(workers, left)
    while left > 0:
        sizer.measured(size := sizer.size(left), size * 0.1, 10 * size)
        left, batches = left - size, batches + 1
    assert batches < 160_000


def test_one_odd_batch_does_not_sway_a_large_pool(clock):
    sizer = sizer_for(4000, 10**8)
    for _ in range(1000):
        sizer.measured(10, 1.0, 100)
    usual = sizer.size()
    sizer.measured(10, 0.001, 100)
    assert usual > 10 and sizer.size() == pytest.approx(usual, abs=1)
