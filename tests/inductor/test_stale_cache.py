"""How a cached graph is told from a fresh one, by their printed text."""

import pytest

from acccheck.inductor.stale_cache import difference

CACHED = 'div: "f16[256][1]cpu" = torch.ops.aten.div.Tensor(arg0_1, 255);  arg0_1 = None'


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [
        ("[1]cpu", "", None),
        (': "f16[256][1]cpu"', "", None),
        ("255", "254", "has aten.div.Tensor(255) and lacks aten.div.Tensor(254)"),
        ("f16", "bf16", "has aten.div.Tensor in f16, not bf16"),
    ],
)
def test_what_counts_as_another_graph(old, new, found):
    assert difference(CACHED, CACHED.replace(old, new)) == found


def test_padding_a_matmul_does_not_count():
    pad = '\npad: "{}[8]" = torch.ops.aten.constant_pad_nd.default(div, [0, 3])'
    assert difference(CACHED + pad.format("f16"), CACHED + pad.format("f32")) is None
