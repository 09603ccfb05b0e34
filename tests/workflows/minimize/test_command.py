import pytest
import torch

from acccheck.cli import main
from tests.backends import CUDA, INTERPRETER, on
from tests.harness import python

PROGRAM = """
import sys, torch, torch._inductor.config
torch._inductor.config.triton.inject_relu_bug_TESTING_ONLY = "accuracy"
def fn(x, w):
    return torch.relu(x @ w + 1) * 2
with torch.device(sys.argv[1]):
    torch.compile(fn)(torch.randn(3, 4), torch.randn(4, 5))
"""


@pytest.mark.spawns
@on(INTERPRETER, CUDA)
def test_from_a_failed_run_to_a_repro(backend, tmp_path, capsys):
    (tmp_path / "model.py").write_text(PROGRAM)
    variables = {"ACCCHECK": "1", "ACCCHECK_DIR": str(tmp_path), **backend.environment}
    python(tmp_path / "model.py", backend.device, **variables).check_returncode()
    (snapshot,) = tmp_path.glob("*/*/data_fail_1.pth")

    assert main(["minimize", "--emit-test", str(snapshot)]) == 1
    assert "Confirmed in a fresh process" in capsys.readouterr().out
    text = snapshot.with_name("repro.py").read_text()
    assert "return torch.relu(a)" in text and "torch.randn(" in text
    assert "acccheck" not in text.lower() and len(text.splitlines()) <= 30
    page = snapshot.with_name("issue.md").read_text()
    assert text in page and "minimized" in page
    assert '`backend="aot_eager"` | 0 |' in page and '`backend="inductor"` | 0 |' not in page
    # With CI set, torch's test runner needs the packages of PyTorch's own CI.
    test = python(snapshot.with_name("test_repro.py"), CI="")
    assert test.returncode == 1 and "FAIL: test_relu_matches_eager" in test.stderr, test.stderr
    (tmp_path / "fixed.py").write_text(text.replace("'accuracy'", "None"))
    python(tmp_path / "fixed.py").check_returncode()

    whole = snapshot.read_bytes()
    for command in ("minimize", "stress"):
        snapshot.write_bytes(whole[: len(whole) // 2])
        assert main([command, str(snapshot)]) == 2
        (said,) = capsys.readouterr().err.splitlines()
        assert "truncated" in said
        torch.save({"weight": torch.ones(2)}, snapshot)
        assert main([command, str(snapshot)]) == 2
        (said,) = capsys.readouterr().err.splitlines()
        assert "not a snapshot of acccheck" in said
