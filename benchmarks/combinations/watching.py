"""What can be seen of a job from inside it."""

import gc
import hashlib
import inspect
from collections import Counter

import torch
from torch._dynamo.utils import counters
from torch.multiprocessing.reductions import StorageWeakRef

from acccheck.session import activation


class Watch:
    """Notes a job's bits, its effects and the tensors that it keeps alive, as data for JSON.

    The job runs with the garbage collector off, as many training loops do, so a tensor that only a
    collection would free counts as alive. Compiling leaves cycles of torch's own, so the collector
    does run before a look if Dynamo has compiled a graph since the last.
    """

    def __init__(self):
        self.bits, self.values, self.alive = {}, {}, {}
        self.counts = Counter()
        self.forwards = {}  # for each look after a forward: whether acccheck compared a call of it
        self.saved = []  # the tensors that a compiled call saved for its backward
        self._storages = {}
        self._earlier_graphs = _graphs()

    def record(self, name, tensor):
        if tensor is not None:
            tensor = tensor.detach().cpu().contiguous().flatten()
            self.bits[name] = hashlib.sha256(tensor.view(torch.uint8).numpy()).hexdigest()[:16]

    def record_result(self, name, tensor):
        """The values of a result tell how far a planted fault has moved it."""
        self.record(name, tensor)
        if tensor is not None:
            self.values[name] = tensor.detach().cpu().flatten().tolist()

    def track(self, name, tensor):
        self._storages[f"{name} #{len(self._storages)}"] = StorageWeakRef(tensor.untyped_storage())
        return tensor

    def track_saved(self, tensor):
        storage = StorageWeakRef(self.track("saved tensor", tensor).untyped_storage())
        self.saved += [name for name, ref in self._storages.items() if ref == storage]

    def look_after_forward(self, moment, is_compared):
        self.look(moment)
        self.forwards[moment] = is_compared

    def look(self, moment):
        if (graphs := _graphs() - self._earlier_graphs) > self.counts["compiled graphs"]:
            self.counts["compiled graphs"] = graphs
            gc.collect()
        self.alive[moment] = [name for name, ref in self._storages.items() if not ref.expired()]

    def data(self):
        """Call it at the job's end. `garbage` counts the tensors, whoever made them, in cycles."""
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        gc.set_debug(0)
        garbage = sum(type(thing) in (torch.Tensor, torch.nn.Parameter) for thing in gc.garbage)
        frames = [thing.f_code.co_name for thing in gc.garbage if inspect.isframe(thing)]
        types = [type(thing) for thing in gc.garbage]
        ours = {kind.__name__ for kind in types if str(kind.__module__).startswith("acccheck")}
        gc.garbage.clear()
        names = ("bits", "values", "alive", "counts", "forwards", "saved")
        found = {name: getattr(self, name) for name in names}
        return found | {"garbage": garbage, "beside it": [*dict.fromkeys(frames), *sorted(ours)]}


def _graphs():
    return counters["stats"]["unique_graphs"]


def comparisons():
    """How many whole-graph checks acccheck has counted so far."""
    session = activation.current()
    return sum(graph.launches for graph in session.report.graphs) if session else 0
