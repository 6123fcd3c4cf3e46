"""Traffic that makes no sense must still give tables that keep their promises."""

import random

import pytest

from tests.support.environment import exhaustive
from tests.support.internals import patch
from tests.support.journeys import followed
from tests.support.pcaps import CLIENT6, MS, SERVER6, Flow, Wire


def jumbled_frame(dice, flows):
    """Draw from so few values that packets are forever mistaken for each other."""
    flow, small = dice.choice(flows), dice.randrange(4)
    ip = {"ip_id": dice.randrange(3)}
    return dice.choice(
        [
            flow.udp(bytes([small]) * dice.choice([0, 4, 30]), **ip),
            flow.echo(small, reply=dice.random() < 0.5),
            *(
                flow.tcp(*dice.choices(range(-20, 40, 10), k=2), small * 10, flags, **ip)
                for flags in dice.choices([0, 2, 4, 16, 16, 17, 18, 24, 24], k=3)
            ),
        ]
    )


@pytest.mark.parametrize("seed", [*range(12), *exhaustive(range(12, 30))])
def test_jumbled_traffic(tmp_path, monkeypatch, seed):
    dice, wire = random.Random(seed), Wire(tmp_path / "host")
    flows = [Flow(), Flow(CLIENT6, SERVER6), Flow(dst_port=53), Flow("192.0.2.3")][: 1 + seed % 4]
    flows += [flow.reverse() for flow in flows]
    for _ in range(dice.choice([1, 5, 40, 400])):
        time = dice.randrange(dice.choice([3, 100 * MS, 20_000 * MS]))
        points = dice.sample("abc", dice.randint(1, 3))
        times = {point: time + dice.randrange(dice.choice([1, MS])) for point in points}
        wire.see(jumbled_frame(dice, flows), **times)
    patch(monkeypatch, traffic_window_rows=dice.choice([64, 256, 4096]))
    assert followed(wire.write(b=dice.choice([30, 42, 60, 200]))).table("packets").num_rows
