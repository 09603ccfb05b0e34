import torch
from torch.export import Dim

from acccheck.graph_check import package


class Lookup(torch.nn.Module):
    def forward(self, table, indices, longer):
        return table[indices].sum(-1) + longer[1:]


def test_other_sizes_keep_to_the_ranges_the_relations_and_the_values():
    inputs = [torch.randn(3, 4), torch.tensor([2, 0, 1, 1, 2, 0]), torch.randn(7)]
    n = Dim("n", min=4, max=10)
    program = torch.export.export(
        Lookup(), tuple(inputs), dynamic_shapes=(None, {0: n}, {0: n + 1})
    )
    found = list(package.other_sizes(program, inputs))
    assert [len(indices) for _, indices, _ in found] == [7, 10, 4]
    for own in found:
        assert program.module()(*own).shape == own[1].shape


def test_a_static_program_has_no_other_sizes():
    inputs = [torch.randn(3, 4), torch.tensor([2, 0]), torch.randn(3)]
    assert list(package.other_sizes(torch.export.export(Lookup(), tuple(inputs)), inputs)) == []
