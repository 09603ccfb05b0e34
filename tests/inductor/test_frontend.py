import functools

import torch
from torch._inductor import config, lowering
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.fx_passes import post_grad
from torch._inductor.pattern_matcher import Arg, CallFunction, register_graph_pattern

from acccheck.base.sources import owner_of
from acccheck.inductor.frontend import extensions, lowering_owner

EXP = torch.ops.aten.exp.default


class MyPass(CustomGraphPass):
    def __call__(self, graph):
        pass

    def uuid(self):
        return None


def ours(**settings):
    """Other tests of this process may have added lowerings of their own."""
    with config.patch(settings):
        return [found for found in extensions() if found.owner.module == __name__]


def test_what_torch_ships_has_no_owner():
    assert lowering_owner("aten.exp.default") is None and owner_of(torch.nn.ReLU()) is None
    assert all(not found.owner.package for found in extensions()) and not ours()


def test_a_lowering_is_the_users_however_torch_wraps_it(monkeypatch):
    disguised = functools.wraps(lowering.lowerings[EXP])(lambda x: x)
    for function in (disguised, lowering.make_pointwise(lambda x: x)):
        monkeypatch.setitem(lowering.lowerings, EXP, function)
        assert str(lowering_owner("aten.exp.default")).startswith("your code (")
        assert [found.what for found in ours()] == ["the lowering of aten.exp"]


def test_a_pass_comes_with_what_a_script_needs_to_set_it():
    (found,) = ours(post_grad_custom_post_pass=MyPass())
    assert (found.option, found.expression) == ("post_grad_custom_post_pass", "MyPass()")


def test_a_pattern_among_torchs_own_is_found(monkeypatch):
    table = post_grad.pass_patterns[0]
    monkeypatch.setitem(table.patterns, ("call_function", EXP), [])
    register_graph_pattern(CallFunction(EXP, Arg()), pass_dict=table)(lambda match, x: None)
    assert [found.what for found in ours()] == ["a pattern of the post_grad passes"]


def test_an_installed_package_is_named():
    import numpy

    assert str(owner_of(functools.partial(numpy.isscalar))).startswith("the package numpy (")
