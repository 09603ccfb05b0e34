import threading
import types

import torch

from acccheck.workflows.check.subject import Options, UserModel, copied


def test_copies_keep_overlap_ties_and_history():
    base, weight = torch.arange(8.0), torch.nn.Parameter(torch.ones(2))
    roots = {"a": base[1:5], "b": [base[3:]], "tied": {"x": weight, "y": weight}, "h": weight * 2}
    copies, leaves = copied(roots)
    copies["a"].zero_()
    assert copies["b"][0].tolist() == [0, 0, 5, 6, 7] and base[3] == 3
    assert copies["tied"]["x"] is copies["tied"]["y"] is leaves["tied['x']"] is not weight
    assert not copies["h"].is_leaf and leaves["h"].is_leaf


def test_what_has_no_copy_is_shared():
    holder = types.SimpleNamespace(lock=threading.Lock(), library=torch, items=[])
    copy = copied({"holder": holder})[0]["holder"]
    assert copy.lock is holder.lock and copy.items is not holder.items


def test_what_a_function_reaches_through_its_closure_is_put_back():
    class Tally:
        calls = 0

    log, table, tally, count, generator = [1], {"a": 1}, Tally(), 0, torch.Generator()

    def model(x):
        nonlocal count
        count, tally.calls = count + 1, tally.calls + 1
        log.append(table.pop("a"))
        return x + torch.rand(4, generator=generator)

    runs = UserModel(model, [torch.ones(4)], {}, Options())
    assert runs.eager().unlike(runs.eager()) == []
    assert (log, table, tally.calls, count) == ([1], {"a": 1}, 0, 0)
