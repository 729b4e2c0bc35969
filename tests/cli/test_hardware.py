"""The built-in GPUs, and a user's own file."""

import pytest

from headrace.errors import UserError
from headrace.planner.hardware import load_hardware, recognise
from headrace.planner.machine import described_machine

OWN = {
    "bf16_tflops": "1e2",
    "memory_gib": 24,
    "memory_gb_per_s": 1000,
    "gpus_per_node": 2,
    "gpus_per_nvlink_domain": 2,
    "nvlink_gb_per_s": 30,
    "network_gb_per_s": 10,
}


def load(tmp_path, content):
    if isinstance(content, dict):
        content = "".join(f"{key}: {value}\n" for key, value in (OWN | content).items()).encode()
    (tmp_path / "own.yaml").write_bytes(content)
    return load_hardware(str(tmp_path / "own.yaml"))


@pytest.mark.parametrize(
    ("name", "ranks", "node", "domain"),
    [("h100", 256, 8, 8), ("H200", 12, 6, 6), ("b200", 3, 3, 3), ("gb300", 256, 4, 64), ("gb300", 144, 4, 72)],
)
def test_ranks_fill_nodes_and_domains_evenly(name, ranks, node, domain):
    hardware = load_hardware(name)
    assert (hardware.ranks_per_node(ranks), hardware.ranks_per_domain(ranks)) == (node, domain)


@pytest.mark.parametrize(
    ("device_name", "name", "memory_gib", "host_in"),
    [
        ("NVIDIA GeForce RTX 3090", "rtx-3090", 24, 23),
        ("NVIDIA GeForce RTX 4090 D", "rtx-4090", 24, 23),
        ("NVIDIA GeForce RTX 5090", "rtx-5090", 32, 46),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "rtx-pro-6000", 95.5, 46),
        ("NVIDIA L4", "l4", 22.4, 23),
        ("NVIDIA L40S", "l40s", 44.9, 23),
        ("NVIDIA A100 80GB PCIe", "a100", 80, 23),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb", 40, 23),
        ("NVIDIA GB10", "gb10", 112, 46),
        ("NVIDIA GH200 480GB", "h200", 141, 46),
    ],
)
def test_a_card_is_recognised_by_the_name_that_cuda_gives_it(device_name, name, memory_gib, host_in):
    assert recognise(device_name) == name
    hardware = load_hardware(name.replace("-", "").upper())
    assert (hardware.memory_gib, hardware.host_in_gb_per_s) == (memory_gib, host_in)
    machine = described_machine(hardware, 1)
    assert machine.unified == (machine.host == 0) == (name == "gb10")


@pytest.mark.parametrize("device_name", ["NVIDIA L40", "NVIDIA RTX A1000", "NVIDIA RTX 6000 Ada Generation"])
def test_a_similar_name_is_another_card(device_name):
    assert recognise(device_name) is None


def test_a_file_takes_the_common_figures_that_it_does_not_set(tmp_path):
    hardware = load(tmp_path, {"link_efficiency": 0.5, "reserved_gib": 1})
    assert (hardware.bf16_tflops, hardware.link_rate("network"), hardware.reserved_bytes(1)) == (100, 5e9, 2**30)
    assert hardware.grouped_efficiency == load_hardware("h100").grouped_efficiency


def test_an_unknown_name_gets_the_known_ones():
    with pytest.raises(UserError, match=r"v100 is no known GPU.*h100, h200, b200, gb300, .*rtx-4090"):
        load_hardware("v100")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "describes no hardware"),
        (b"memory_gib: [", "not valid YAML"),
        (b"\x80\x81", "not valid YAML"),
        (b"memory_gib: 24", "lacks bf16_tflops, memory_gb_per_s"),
        ({"memory": 24}, "unknown key `memory`.*memory_gib"),
        ({"memory_gib": "24GiB"}, "`memory_gib` cannot be '24GiB'"),
        ({"nvlink_gb_per_s": 0}, "above 0"),
        ({"gpus_per_node": 1.5}, "whole number"),
        ({"dense_efficiency": 77}, "at most 1"),
        ({"network_latency_us": -1}, "at least 0"),
        ({"gpus_per_nvlink_domain": 3}, "whole nodes"),
        ({"unified_memory": 2}, "true or false"),
        ({"memory_gib": 1}, "Reserve less"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, content)
