# What `headrace plan --hardware` knows. Each figure is for one GPU, and links are counted in one direction.
# A file of your own holds the keys of one entry under `gpus`, and may override any under `common`.
#
# Sources:
#   [aic]      github.com/ai-dynamo/aiconfigurator, aic-core/src/aiconfigurator_core/systems/: h100_sxm.yaml at a0cac51,
#              h200_sxm.yaml at e2cd9f3, b200_sxm.yaml at 06d26da and gb300.yaml at 0b077da
#   [nccl]     github.com/NVIDIA/nccl, src/graph/tuning.cc at 01afd20: rings with the LL128 protocol. The table is
#              older than these GPUs.
#   [nccl964]  github.com/NVIDIA/nccl/issues/964: an all-reduce on 4 A100s takes 688 MB
#   [nccl1685] github.com/NVIDIA/nccl/issues/1685: an all-to-all on 8 H100s takes 3.28 GB
#   [slice]    The kernel times of `python -m benchmarks slice` on one H100, with bf16 state. They are carried over to
#              the other GPUs unmeasured.
#   [link]     Copies between pinned memory and one H100, over PCIe 5. They are carried over likewise.
#   [assumed]  Neither measured nor published.

common:
  # Fractions of the peak rates. Those of GEMMs are net of the time to read weights and write gradients, which the
  # simulator adds as memory traffic.
  dense_efficiency: 0.78  # [slice] 40.3 TFLOP in 54.4 ms, of which 2.4 ms are traffic and launches
  grouped_efficiency: 0.78  # [slice] 59.4 TFLOP in 101 ms, of which 24.1 ms are traffic and launches
  attention_efficiency: 0.39  # [slice] 26.4 TFLOP in 69.2 ms, with backward counted as twice forward
  memory_efficiency: 0.91  # [slice] AdamW moves 35.6 GB in 11.7 ms
  link_efficiency: 0.8  # [assumed]
  kernel_latency_us: 3  # [aic], its estimate of a memory-bound kernel's fixed cost
  collective_latency_us: 10  # [nccl], once for each collective
  nvlink_latency_us: 1.9  # [nccl], for each hop
  network_latency_us: 4  # [nccl], for each hop
  reserved_gib: 1.25  # [assumed], for CUDA's context, kernels and graphs
  nccl_reserved_gib: 0.25  # [assumed], on several ranks, for what NCCL adds after it has connected
  # `train` measures what communicators take. `plan` counts it:
  nccl_communicator_gib: 0.67  # [nccl964], for each communicator
  nccl_peer_gib: 0.44  # [nccl1685], for each peer of the token exchange, and [assumed] for no more than a node's
  host_gib: 120  # [assumed], the host memory that each GPU's rank may pin
  host_in_gb_per_s: 46  # [link]
  host_out_gb_per_s: 50  # [link]
  host_both_gb_per_s: 68  # [link], the sum of both directions at once

gpus:
  h100:
    bf16_tflops: 989  # [aic]
    memory_gib: 80  # [aic]
    memory_gb_per_s: 3350  # [aic]
    gpus_per_node: 8  # [aic]
    gpus_per_nvlink_domain: 8  # [aic], the node
    nvlink_gb_per_s: 450  # [aic]
    network_gb_per_s: 50  # [aic], a 400 Gb/s adapter for each GPU
  h200:
    bf16_tflops: 989  # [aic]
    memory_gib: 141  # [aic]
    memory_gb_per_s: 4800  # [aic]
    gpus_per_node: 8  # [aic]
    gpus_per_nvlink_domain: 8  # [aic], the node
    nvlink_gb_per_s: 450  # [aic]
    network_gb_per_s: 50  # [aic], a 400 Gb/s adapter for each GPU
  b200:
    bf16_tflops: 2250  # [aic]
    memory_gib: 180  # [aic]
    memory_gb_per_s: 7700  # [aic]
    gpus_per_node: 8  # [aic]
    gpus_per_nvlink_domain: 8  # [aic], the node
    nvlink_gb_per_s: 900  # [aic]
    network_gb_per_s: 100  # [aic], an 800 Gb/s adapter for each GPU
  gb300:
    bf16_tflops: 2500  # [aic]
    memory_gib: 277.5  # [aic], 284,208 MiB
    memory_gb_per_s: 8000  # [aic]
    gpus_per_node: 4  # [aic]
    gpus_per_nvlink_domain: 72  # [aic], the rack
    nvlink_gb_per_s: 900  # [aic]
    network_gb_per_s: 100  # [aic], an 800 Gb/s adapter for each GPU
