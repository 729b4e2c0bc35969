import pytest

from headrace.config import Options
from headrace.errors import UserError
from headrace.planner.machine import free_host_memory

V2 = {"memory.max": "900000", "memory.current": "500000", "memory.stat": "anon 7\nactive_file 1000\ninactive_file 24\n"}
V1 = {
    "memory.limit_in_bytes": "900000",
    "memory.usage_in_bytes": "500000",
    "memory.stat": "total_active_file 1000\ntotal_inactive_file 24\n",
}


@pytest.mark.parametrize(
    ("membership", "folders", "free"),
    [
        ("0::/", {}, 2_048_000),
        ("0::/job", {"job": V2 | {"memory.max": "max"}}, 2_048_000),
        ("0::/job", {"job": V2}, 401_024),
        ("0::/job/step", {"job": V2, "job/step": V2 | {"memory.max": "1900000"}}, 401_024),
        ("0::/path/outside", {"": V2}, 401_024),
        ("5:cpu:/\n4:memory:/job\n0::/", {"memory/job": V1}, 401_024),
        ("4:memory:/job", {"memory/job": V1 | {"memory.limit_in_bytes": str(2**63 - 4096)}}, 2_048_000),
    ],
)
def test_a_containers_limit_counts(tmp_path, membership, folders, free):
    files = {"proc/meminfo": "MemTotal:  4000 kB\nMemAvailable:   2000 kB\n", "proc/self/cgroup": membership + "\n"}
    files |= {f"sys/fs/cgroup/{folder}/{name}": text for folder in folders for name, text in folders[folder].items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_host_memory(tmp_path) == free


@pytest.mark.parametrize(
    ("text", "size"), [("24GiB", 24 << 30), ("24 GB", 24 * 10**9), ("1.5g", 3 << 29), ("512MiB", 512 << 20)]
)
def test_gpu_memory_takes_binary_and_decimal_units(text, size):
    assert Options(gpu_memory=text).gpu_memory_bytes == size


@pytest.mark.parametrize("text", ["24", "0GiB", "-1GiB", "much", ""])
def test_gpu_memory_needs_a_unit(text):
    with pytest.raises(UserError, match="such as 24GiB"):
        Options(gpu_memory=text)
