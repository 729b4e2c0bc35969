import pytest

from headrace.config import Options
from headrace.errors import UserError
from headrace.planner.hardware import load_hardware
from headrace.planner.machine import described_machine, free_host_memory
from headrace.train.build import build_config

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
@pytest.mark.parametrize("name", ["gpu", "host"])
def test_a_size_needs_a_unit(name, text):
    with pytest.raises(UserError, match=f"--{name}-memory cannot be .* such as 24GiB"):
        Options(**{f"{name}_memory": text})


def test_the_ranks_of_a_node_share_its_stated_memory_and_never_get_more_than_is_free():
    machine = described_machine(load_hardware("h100"), 16)
    hosts = [machine.within(Options(host_memory=size)).host / 2**30 for size in ("16GiB", "512GiB", "4TiB", None)]
    assert hosts == [0, 60, 120, 120]
    assert machine.within(Options(host_memory="512GiB")).gpu == machine.gpu
    assert described_machine(load_hardware("gb10"), 1).within(Options(host_memory="64GiB")).gpu == 60 << 30


def test_a_run_keeps_to_the_stated_host_memory(folders):
    def planned(**options):
        return build_config(Options(model=str(folders("mixtral")), seq_len=16, device="cpu", **options)).strategy

    with pytest.raises(UserError, match=r"--host-memory allows 1\.00 KiB.*leaving out --host-memory"):
        planned(host_memory="1KiB")
    assert planned(host_memory="1GiB").memory == planned().memory
