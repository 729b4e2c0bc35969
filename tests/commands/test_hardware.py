"""The built-in GPUs, and a user's own file."""

import pytest

from headrace.errors import UserError
from headrace.schedule.hardware import load_hardware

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


def test_a_file_takes_the_common_figures_that_it_does_not_set(tmp_path):
    hardware = load(tmp_path, {"link_efficiency": 0.5, "reserved_gib": 1})
    assert (hardware.bf16_tflops, hardware.link_rate("network"), hardware.reserved_bytes(1)) == (100, 5e9, 2**30)
    assert hardware.grouped_efficiency == load_hardware("h100").grouped_efficiency


def test_an_unknown_name_gets_the_known_ones():
    with pytest.raises(UserError, match=r"a100 is no known GPU.*h100, h200, b200, gb300"):
        load_hardware("a100")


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
        ({"memory_gib": 1}, "Reserve less"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, content)
