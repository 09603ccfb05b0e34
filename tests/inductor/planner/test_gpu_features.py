"""Every launch of every feature that Inductor has for GPUs is checked, and passes."""

import pytest
import torch

import acccheck
from tests.backends import on_triton
from tests.gpu_features import FEATURES
from tests.harness import assert_all_checked, generated, launches_in, wrappers

# Their launches run more or fewer times than they stand in the wrapper.
CONTROL_FLOW = ("cond", "while_loop")


@on_triton
@pytest.mark.parametrize("name", sorted(FEATURES.keys() - {"user_kernel"}))
def test_feature(backend, name):
    feature = FEATURES[name]
    with wrappers() as sources, acccheck.checking(stages=False) as report:
        outputs = feature.run(backend.device)
    assert any(feature.marker in source for source in sources), "the feature did not happen"
    assert_all_checked(report)
    if name not in CONTROL_FLOW:
        assert sum(kernel.launches for kernel in generated(report)) == launches_in(sources)
    if feature.matches_eager:
        torch.testing.assert_close(outputs, feature.eager(backend.device), rtol=2e-3, atol=2e-3)
