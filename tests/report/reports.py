"""Reports made up for tests, with no compilation."""

from acccheck.base.skips import Reason
from acccheck.report.records import REPORT_FILE, Failure, GraphRecord, KernelRecord
from acccheck.report.results import Report

# Only the fields that every writer of format 1 must give.
MINIMAL = {
    "format": 1,
    "kernels": [
        {
            **{"name": "triton_poi_fused_relu_0", "backend": "triton", "launches": 3},
            **{"passed": 2, "failed": 1, "skipped": 0, "skip_reasons": {}, "ill_conditioned": 0},
        }
    ],
    "failures": [
        {
            **{"level": "kernel", "name": "triton_poi_fused_relu_0", "invocation": 3},
            **{"ops": ["aten.relu.default"], "source": "model.py:41", "culprit": None},
            **{"snapshot": "k/data_fail_3.pth", "script": "k/replay.py"},
        }
    ],
}


def kernel(name="add", **fields):
    defaults = {"backend": "triton", "id": f"{name}-1", "graph": "forward"}
    return KernelRecord(name=name, **{**defaults, **fields})


def failure(name="add", **fields):
    defaults = {"id": f"{name}-1", "graph": "forward", "message": f"{name} is wrong"}
    return Failure(name=name, **{"level": "kernel", "invocation": 1, **defaults, **fields})


def output(**figures):
    counts = {"elements": 8, "nan": 0, "inf": 0, "zeros": 0}
    extremes = {"min": -1.0, "max": 1.0, "error": 1e-7}
    return {"dtype": "float32", "shape": [8], **counts, **extremes, **figures}


def first_nan(time_ns, **fields):
    place = {"op": "aten.log.default", "source": "loss.py:7"}
    return {
        "time_ns": time_ns,
        "invocation": 40_000,
        "output": 0,
        "origin": "op",
        **place,
        **fields,
    }


def of_rank(rank, *, fails=False, started=1000.0, **environment):
    """One rank of a job with eight ranks to a host."""
    place = {"job": "a", "world_size": 4, "host": f"node{rank // 8}", "pid": 100 + rank}
    return Report(
        kernels=[kernel(passed=int(not fails), failed=int(fails))],
        failures=[failure()] * fails,
        environment={**place, "started": started + rank / 1000, **environment},
        rank=rank,
    )


def saved(report, folder):
    folder.mkdir(parents=True, exist_ok=True)
    report.save(folder)
    return folder / REPORT_FILE


UNDECIDED = Reason.UNDECIDED.text("it differs from eager by up to 0.25")


def finished(*kernels, graphs=None, **fields):
    """A run that ended normally. Unless `graphs` says otherwise, its graph was checked whole."""
    graphs = [GraphRecord(name="forward", compared=True)] if graphs is None else graphs
    return Report(list(kernels), graphs, **{"finished": True, **fields})


def skipped(reason, name="add", **fields):
    return kernel(name, skipped=1, skip_reasons={reason: 1}, **fields)
