from benchmarks import launch_cost
from tests.backends import INTERPRETER, on


@on(INTERPRETER)
def test_a_gpu_would_wait_once_for_a_launch_at_an_old_size_or_a_new_one(backend, tmp_path):
    costs = {
        label: (launch_cost.total(counts, "syncs"), launch_cost.total(counts, "ops"))
        for label, counts in launch_cost.measure(tmp_path)
    }
    for label in ("steady", "new size, after ten others"):
        assert costs[label][0] == 1
        assert 4 < costs[label][1] <= 12
    assert costs["first launch"][1] <= 75
