import pytest

from acccheck.plan import Op, Slice, slicing

OPS = (
    Op("a", "aten.neg.default(x)", "aten.neg.default", ("x",)),
    Op("b", "aten.add.Tensor(a, y)", "aten.add.Tensor", ("a", "y")),
    Op("c", "aten.exp.default(a)", "aten.exp.default", ("a",)),
    Op("d", "aten.mul.Tensor(b, c)", "aten.mul.Tensor", ("b", "c")),
)
PART = Slice(("x", "y"), ops=OPS, outputs=("d", "c"))


def names(ops):
    return "".join(op.name for op in ops)


def test_ancestors_keep_their_order():
    assert names(slicing.ancestors(OPS, "c")) == "ac"
    assert names(slicing.ancestors(OPS, "c", "b", "x")) == "abc"
    assert slicing.earliest_output(PART, [0, 1]) == 1


def test_a_subslice_stops_at_given_values_but_computes_its_outputs():
    part = slicing.subslice(PART, ["d"], {"b", "d"}.__contains__)
    assert (names(part.ops), part.inputs, part.outputs) == ("acd", ("b", "x"), ("d",))


def test_subgraphs_are_kept_if_called_directly_or_not():
    inner, unused = "def inner(v):\n    return v", "def outer_2(v):\n    return v"
    outer = "def outer(v):\n    return inner(v)"
    found = slicing.called_subgraphs([Op("a", "outer(x)")], [inner, unused, outer])
    assert found == (inner, outer)


def test_items_and_whole_copies_are_recognized():
    assert slicing.tuple_item(Op("a", "topk[1]")) == ("topk", 1)
    assert slicing.tuple_item(Op("a", "f(topk[1])")) is None
    assert slicing.copied_value(Op("a", "b.to(x.dtype)", "aten.copy_.default")) == "b"
    assert slicing.copied_value(Op("a", "b.to(x.dtype)", "aten.to.dtype")) is None


def test_a_standalone_mutation_is_a_clone_and_a_write():
    call = "eager.mutated(memory.with_strides(x, [1]), lambda it: aten.add_.Tensor(it, s0))"
    clone, write = slicing.standalone(Op("a", call, "aten.add_.Tensor", ("x",)), ["s0", "s"])
    assert (clone.call, clone.uses) == ("x.clone()", ("x",))
    assert (write.call, write.uses) == ("aten.add_.Tensor(a, s0)", ("a", "x", "s0"))
    assert slicing.standalone(Op("a", "registry.user_kernel('k', x)"), []) == []


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"multiples": False}, "f(x, [2, 16], 8)"),
        ({"multiples": True}, "f(x, [2, 4], 8)"),
        ({"multiples": True, "anywhere": True}, "f(x, [2, 4], 2)"),
    ],
)
def test_sizes_are_replaced_where_they_are_likely_to_be_sizes(options, expected):
    assert slicing.renumbered(Op("a", "f(x, [8, 16], 8)"), 8, 2, **options).call == expected
