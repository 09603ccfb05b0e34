import pytest
import torch

from acccheck.base import devices
from acccheck.settings import Settings

GB = 2**30
V2, V1 = "sys/fs/cgroup", "sys/fs/cgroup/memory"


def meminfo(gigabytes):
    return {"proc/meminfo": f"MemFree: 1 kB\nMemAvailable:   {gigabytes * 2**20} kB\n"}


@pytest.mark.parametrize(
    ("files", "cap"),
    [
        ({}, 4 * GB),
        (meminfo(500), 4 * GB),
        (meminfo(2), GB),
        (
            meminfo(500)
            | {"proc/self/cgroup": "0::/\n", f"{V2}/memory.stat": f"anon 5\ninactive_file {GB}\n"}
            | {f"{V2}/memory.max": f"{4 * GB}\n", f"{V2}/memory.current": f"{3 * GB}\n"},
            GB,
        ),
        (
            meminfo(6)
            | {"proc/self/cgroup": "0::/\n", f"{V2}/memory.max": "max\n"}
            | {f"{V2}/memory.current": "7\n"},
            3 * GB,
        ),
        (
            meminfo(500)
            | {"proc/self/cgroup": "5:cpu:/other\n4:memory:/job/step\n"}
            | {f"{V1}/job/memory.limit_in_bytes": f"{5 * GB}"}
            | {f"{V1}/job/memory.usage_in_bytes": f"{GB}"},
            2 * GB,
        ),
    ],
    ids=["no proc", "large host", "small host", "docker", "no limit", "slurm"],
)
def test_the_host_gives_half_of_what_is_left(tmp_path, files, cap):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert devices.host_cap(tmp_path) == cap


def test_an_accelerator_gives_half_of_its_free_and_cached_memory(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda device: (20 * GB, 80 * GB))
    monkeypatch.setattr(torch.accelerator, "memory_reserved", lambda device: 50 * GB)
    monkeypatch.setattr(torch.accelerator, "memory_allocated", lambda device: 40 * GB)
    assert Settings().memory_cap("cuda:1") == 15 * GB
    assert Settings().memory_cap("cpu") <= 4 * GB
    assert Settings(max_memory=0).memory_cap("cuda:1") == 0


@pytest.mark.cuda
def test_a_gpu_gives_less_once_memory_is_taken():
    before = devices.default_cap("cuda")
    taken = torch.empty(GB, dtype=torch.uint8, device="cuda")
    assert devices.default_cap(taken.device) == pytest.approx(before - GB / 2, abs=GB / 4)
