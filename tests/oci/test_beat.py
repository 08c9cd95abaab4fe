from types import SimpleNamespace

import pytest

from p2pimg.oci import beat


@pytest.mark.parametrize(("now", "wait"), [(10.0, 0.5), (10.2, 0.3), (10.499, 0.501)])
def test_a_timer_that_fires_just_early_does_not_fire_again(monkeypatch, now, wait):
    monkeypatch.setattr(beat, "time", SimpleNamespace(monotonic=lambda: now))
    assert beat.until_beat(0.5) == pytest.approx(wait)
