"""A method of an object made while tracing updates a captured dict, and the update is lost."""

import torch

SOURCE = "pytorch/pytorch#197896"
KIND = "trace"
BACKENDS = ("cpp",)
CULPRIT = "Dynamo side effects: closure of a method"
STANDALONE = True


def build():
    steps = {"taken": 0}

    class Clock:
        def tick(self):
            steps["taken"] += 1

    def step(x):
        Clock().tick()
        return x.cos()

    return step, steps


def run(wrap):
    step, steps = build()
    step = wrap(step)
    for _ in range(3):
        step(torch.ones(24))
    return steps["taken"]


if __name__ == "__main__":
    print("same" if run(torch.compile) == run(lambda f: f) else "differs")
