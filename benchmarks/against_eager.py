"""What `acccheck run --against-eager` concludes on real programs, and what it leaves on the disk.

    python -m benchmarks.against_eager cases [KIND or NAME ...]
    python -m benchmarks.against_eager zoo [--models ...] [--dtypes ...] [--steps 3]
    python -m benchmarks.against_eager trainer

`cases` and `zoo` make all the runs in this process, as the tests do. `trainer` uses the command
itself, on a Hugging Face script that resumes from a checkpoint, and needs `accelerate`.
"""

import argparse
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import types
import warnings
from pathlib import Path

from benchmarks.zoo import NAMES

CASES = Path(__file__).parents[1] / "tests" / "cases"
STAGES = {"trace": "dynamo", "autograd": "aot_autograd", "program": "inductor", "benign": None}
TRAINER = """
import csv, os, sys, torch, transformers as hf
from transformers.trainer_utils import get_last_checkpoint

class Tokens(torch.utils.data.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        with open(f"read_by_{torch.utils.data.get_worker_info().id}.txt", "a") as log:
            print(index, file=log)
        ids = torch.randint(3, 50, (8,))
        return {"input_ids": ids, "labels": ids}

class Log(hf.TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            with open("log.csv", "a", newline="") as file:
                csv.writer(file).writerow([state.global_step, logs["loss"], logs["grad_norm"]])

hf.set_seed(0)
model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2))
arguments = hf.TrainingArguments(
    "out", max_steps=int(sys.argv[1]), per_device_train_batch_size=4, save_steps=2,
    save_total_limit=2, logging_steps=1, dataloader_num_workers=2, dataloader_prefetch_factor=1,
    torch_compile=len(sys.argv) > 2, use_cpu=True, report_to=[], disable_tqdm=True,
)
trainer = hf.Trainer(model, arguments, train_dataset=Tokens(), callbacks=[Log()])
trainer.train(resume_from_checkpoint=get_last_checkpoint("out") if os.path.isdir("out") else None)
trainer.save_model("final")
"""


def concluded(name, program, keep):
    """Prints the conclusion of the command's own report, and gives the stages that it blames."""
    from acccheck.base.log import logger
    from acccheck.report.conclusion import Conclusion
    from tests.program.in_process import against_eager

    logger.disabled = True
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        report = against_eager(program, keep / name if keep else Path(folder))
    whole = Conclusion.of(report)
    failures = [(f.culprit, f.invocation, f.details["differences"][0]) for f in report.failures]
    doubts = [text for graph in report.graphs if graph.undecided for text in graph.differences]
    agreed = sum(graph.passed for graph in report.graphs)
    print(name, whole.name, f"{agreed} agree", *failures, *doubts, *whole.missing, sep="; ")
    return [failure.details["stage"] for failure in report.failures]


def cases(args):
    from tests.program.in_process import calls_of

    right = []
    for file in sorted(CASES.rglob("[a-z]*.py")):
        kind = re.search(r'KIND = "(\w+)"', text := file.read_text())[1]
        if kind in STAGES and {kind, file.stem} & set(args.names or STAGES):

            def program(file=file, is_script="STANDALONE" in text):
                case = runpy.run_path(str(file), run_name="__main__")
                return is_script or calls_of(types.SimpleNamespace(**case))()

            right.append(
                concluded(file.stem, program, args.keep) == [STAGES[kind]] * (kind != "benign")
            )
    print(f"{sum(right)} of {len(right)} cases get the right blame, or rightly none")
    return all(right)


def zoo(args):
    import torch

    from benchmarks.models import workload

    failed = 0
    for name in args.models:
        for dtype in args.dtypes:

            def program(name=name, dtype=dtype):
                step = workload(name, args.mode, getattr(torch, dtype), "cpu")
                for _ in range(args.steps):
                    step()

            failed += bool(concluded(f"{name} {dtype}", program, args.keep))
    print(f"{failed} of {len(args.models) * len(args.dtypes)} runs failed")
    return not failed


def trainer(_):
    """Two plain runs and a checked one each take the same checkpoint on from step 2 to step 8."""

    def files_after(*words):
        shutil.rmtree(work)
        shutil.copytree(start, work)
        status = subprocess.run([sys.executable, *words, "train.py", "8", "compiled"], cwd=work)
        own = (path for path in work.rglob("*") if "acccheck_debug" not in path.parts)
        return status.returncode, {path: path.is_file() and path.read_bytes() for path in own}

    with tempfile.TemporaryDirectory() as folder:
        start, work = Path(folder, "start"), Path(folder, "work")
        work.mkdir()
        (work / "train.py").write_text(TRAINER)
        subprocess.run([sys.executable, "train.py", "2"], cwd=work, check=True)
        shutil.copytree(work, start)
        (_, first), (_, second) = files_after(), files_after()
        status, checked = files_after("-m", "acccheck", "run", "--against-eager")
    steady = [path for path in first if first[path] == second.get(path)]
    wrong = [path for path in steady if checked.get(path) != first[path]]
    wrong += checked.keys() ^ first.keys()
    print(f"status {status}; {len(first)} files and folders, {len(steady)} alike in plain runs")
    print("differ after the command:", *wrong or ["none"])
    return not (wrong or status)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["cases", "zoo", "trainer"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--models", nargs="+", default=NAMES.split(), choices=NAMES.split())
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--mode", choices=["training", "inference"], default="training")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder for the records of the runs")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    return int(not globals()[args.what](args))


if __name__ == "__main__":
    sys.exit(main())
