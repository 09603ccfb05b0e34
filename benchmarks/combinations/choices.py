"""The set-ups that a job can have, and the drawing of one combination of them from a number."""

import random

# The values of each choice, with their weights. The first is what a plain job has. Values that
# take long to compile are drawn less often.
CHOICES = {
    "device": {"cpu": 1, "interpreter": 3, "cuda": 4},
    "mode": {"default": 10, "reduce-overhead": 6, "capture": 3, "cpp_wrapper": 3},
    "precision": {
        "float32": 3,
        "bfloat16": 3,
        "float16": 1,
        "bfloat16 autocast": 2,
        "float16 autocast": 3,
    },
    "scaler": {"none": 1, "overflows": 3},
    "compiled": {"model": 5, "deep model": 1, "each block": 4},
    "draw": {"none": 4, "dropout": 4, "randn": 1, "bernoulli": 1, "exponential": 1, "randperm": 1},
    "mask": {"none": 2, "inside": 1, "output": 1},
    "writes": {"none": 5, "average": 1, "batch norm": 1, "cache": 2, "in backward": 1},
    "custom_op": {"none": 4, "forward": 1, "backward": 1},
    "collective": {"none": 4, "forward": 1, "backward": 1},
    "inner_checkpoint": {"no": 3, "yes": 1},
    "outer_checkpoint": {"no": 4, "yes": 2, "reentrant": 1},
    "offload": {"none": 4, "save_on_cpu": 1, "own hooks": 1},
    "batches": {"one": 3, "accumulated": 1, "summed": 1, "one dropped": 1},
    "backward": {"once": 3, "two losses": 1, "twice": 1},
    "autograd": {"eager": 7, "compiled": 1},
    "optimizer": {"eager": 7, "compiled": 1},
    "length": {"short": 24, "long": 1},
    "checking": {"default": 7, "budget": 2, "every call": 1},
}

# What a value needs of the choices above it, since torch has no such job otherwise.
_NEEDS = {
    ("mode", "reduce-overhead"): lambda c: c["device"] == "cuda",
    ("mode", "capture"): lambda c: c["device"] == "cuda",
    ("mode", "cpp_wrapper"): lambda c: c["device"] == "cpu",
    ("scaler", "overflows"): lambda c: c["precision"] == "float16 autocast",
    ("offload", "save_on_cpu"): lambda c: c["mode"] != "capture",
    ("offload", "own hooks"): lambda c: c["mode"] != "capture",
    ("outer_checkpoint", "yes"): lambda c: c["mode"] != "capture" or not _has_generators(c),
    ("outer_checkpoint", "reentrant"): lambda c: not _has_generators(c),
    ("autograd", "compiled"): lambda c: c["writes"] != "in backward",
}


def _has_generators(chosen):
    """Whether torch gives the graph generators of its own, which no checkpoint around it rewinds.

    A job turns those off, but not for a capture, nor for what autograd's own thread compiles.
    """
    parts = chosen["device"], chosen["draw"], chosen["inner_checkpoint"]
    return parts == ("cuda", "randperm", "yes")


def combination(number, **overrides):
    """Each choice has a seed of its own, so an override changes only the choices that need it."""
    chosen = {}
    for name, weights in CHOICES.items():
        values = [value for value in weights if _NEEDS.get((name, value), lambda _: True)(chosen)]
        dice = random.Random(f"{number} {name}")
        chosen[name] = overrides.pop(name, dice.choices(values, [weights[v] for v in values])[0])
        if chosen[name] not in weights:
            raise ValueError(f"{name} is one of {list(weights)}, and not {chosen[name]!r}")
    if overrides:
        raise ValueError(f"the choices are {list(CHOICES)}, and not {list(overrides)}")
    return chosen


def plain(**overrides):
    """The combination that has nothing but `overrides`."""
    return combination(0, **{name: next(iter(v)) for name, v in CHOICES.items()} | overrides)


def describe(chosen):
    """The choices that differ from a plain job's."""
    usual = plain()
    return ", ".join(f"{k}={v}" for k, v in chosen.items() if v != usual[k]) or "a plain job"
