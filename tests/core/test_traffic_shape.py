from breakeven_core.traffic_shape import MIN_REQUESTS, ShapeMeter, TrafficShape


def test_a_quiet_night_does_not_move_the_shape_far_but_new_traffic_does():
    meter, now = ShapeMeter(), 0

    def run(hours, per_minute, prompt_tokens, streams):
        nonlocal now
        for _ in range(hours * 60):
            now += 60
            meter.read([streams, streams], now)
            for _ in range(per_minute):
                meter.serve(prompt_tokens, 256)
        return meter.shape()

    day = run(12, 20, 8000, 32)
    assert day == TrafficShape(8000, 256, 32)
    assert not run(12, 1, 100, 1).is_far_from(day)
    assert run(48, 20, 500, 32).is_far_from(day)


def test_a_few_requests_have_no_shape_and_tiny_ones_make_a_valid_benchmark():
    meter = ShapeMeter()
    for _ in range(MIN_REQUESTS):
        assert meter.shape() is None
        meter.serve(3, 0)

    assert TrafficShape.of(meter.shape().as_settings()) == TrafficShape(32, 1, 1)
