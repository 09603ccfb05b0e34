import pytest
import torch
from torch import fx

from acccheck.inductor.planner.values import declared_mutations
from acccheck.trace import graph_recorder, ops
from acccheck.trace.record import record

aten = torch.ops.aten

# Each takes a batch, a mean and a variance.
WRITES = [
    (aten.batch_norm_update_stats.default, lambda x, m, v: (x, m, v, 0.1), {1, 2}),
    (aten.native_batch_norm.default, lambda x, m, v: (x, None, None, m, v, True, 0.1, 1), {1, 2}),
    (aten.native_batch_norm.default, lambda x, m, v: (x, None, None, m, v, False, 0.1, 1), set()),
    (aten._native_batch_norm_legit.no_stats, lambda x, m, v: (x, None, None, True, 0.1, 1), set()),
    (aten._foreach_exp_.default, lambda x, m, v: ([x, v],), {0, 2}),
    (aten.add_.Tensor, lambda x, m, v: (m, v), {1}),
    (aten.add.Tensor, lambda x, m, v: (m, v), set()),
]


def tensors():
    return [torch.randn(4, 3), torch.zeros(3), torch.ones(3)]


@pytest.mark.parametrize(("op", "arrange", "changed"), WRITES)
def test_both_recorders_and_the_planner_know_what_an_op_really_writes(op, arrange, changed):
    def program(*inputs):
        op(*arrange(*inputs))
        return ()

    inputs = tensors()
    before = [tensor.clone() for tensor in inputs]
    tape = record(program, inputs)[1]
    assert {at for at in range(3) if not torch.equal(inputs[at], before[at])} == changed
    assert {
        at for s, at in tape.inputs.items() if tape.values[s].storage in tape.written
    } == changed

    named = dict(zip("012", tensors(), strict=True))
    run = graph_recorder.record(lambda values: dict(program(*values.values())), named)
    assert set(map(int, run.trace.written)) == changed

    graph = fx.Graph()
    nodes = [graph.placeholder(name) for name in "xmv"]
    mutations = declared_mutations(graph.call_function(op, arrange(*nodes)))
    assert {nodes.index(mutation.target) for mutation in mutations} == changed


def test_a_change_of_layout_is_a_write_only_on_request():
    assert ops.written_names(aten.t_.default, (), {}) == ()
    assert ops.written_names(aten.t_.default, (), {}, layouts=True) == ("self",)


X = torch.ones(1, 1, 2, 2)


@pytest.mark.parametrize(
    ("op", "args"),
    [
        (aten.rand.default, ([2],)),
        (aten.native_dropout.default, (X, 0.5, True)),
        (aten.native_dropout.default, (X, 0.5, None)),
        (aten.native_dropout.default, (X, 0.5, False)),
        (aten.rrelu_with_noise.default, (-X, X.clone())),
        (aten.rrelu_with_noise.default, (-X, X.clone(), 0.1, 0.3, True)),
        (aten._scaled_dot_product_flash_attention_for_cpu.default, (X, X, X)),
        (aten._fused_sdp_choice.default, (X, X, X, None, 0.5)),
        (aten.sin.default, (X,)),
    ],
)
def test_a_call_is_said_to_draw_when_it_moves_the_generator(op, args):
    state = torch.get_rng_state()
    op(*args)
    assert ops.draws(op, args, {}) != torch.equal(state, torch.get_rng_state())


def test_an_index_depends_on_data_only_if_it_is_a_mask():
    assert ops.depends_on_data(aten.index.Tensor, (X, [None, X > 0]))
    assert not ops.depends_on_data(aten.index.Tensor, (X > 0, [None, X.long()]))
    assert ops.depends_on_data(aten.nonzero.default, (X,))


def test_every_attention_op_is_in_its_family():
    """A new torch may bring another, whose unused results would be compared."""
    found = {name.split("::")[1].split(".")[0] for name in torch._C._dispatch_get_all_op_names()}
    fused = {
        name for name in found if name.startswith("_scaled_dot_product_") and "math" not in name
    }
    assert len(fused) > 8 and fused <= ops.ATTENTION | ops.ATTENTION_BACKWARD
