"""Moving a key of an OrderedDict argument to the end is not replayed, so the next call takes
another entry for the oldest."""

from collections import OrderedDict

import torch

SOURCE = "pytorch/pytorch#198189"
KIND = "trace"
BACKENDS = ("cpp",)
CULPRIT = "Dynamo side effects: OrderedDict.move_to_end"
COMPILE = {}


def fn(x, table):
    oldest = next(iter(table))
    table.move_to_end(oldest)
    return x * table[oldest]


def inputs():
    torch.manual_seed(0)
    table = OrderedDict(low=torch.randn(24), high=torch.randn(24))
    x = torch.randn(24)
    return [(x, table), (x, table)]
