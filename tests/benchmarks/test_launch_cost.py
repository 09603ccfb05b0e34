import functools

import pytest

from benchmarks import launch_cost


@pytest.mark.simulated
def test_a_launch_waits_once_at_an_old_size_or_a_new_one():
    build = functools.partial(launch_cost.block_step, 64, is_training=False)
    costs = launch_cost.measure(build, [*range(50, 63), 64, 64])
    for cost in costs[-2:]:
        assert cost.syncs == 1
        assert 4 < cost.ops <= 16
