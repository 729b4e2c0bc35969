# What `headrace plan --hardware` knows. Each figure is for one GPU, and links are counted in one direction.
# `bf16_tflops` is dense, with fp32 accumulation. On GeForce cards that is half of the rate with fp16 accumulation.
# A file of your own holds the keys of one entry under `gpus`, and may override any under `common`.
#
# Sources:
#   [aic]      github.com/ai-dynamo/aiconfigurator, aic-core/src/aiconfigurator_core/systems/: h100_sxm.yaml at a0cac51,
#              h200_sxm.yaml at e2cd9f3, b200_sxm.yaml at 06d26da, gb300.yaml at 0b077da, l4.yaml at e2cd9f3,
#              and a100_sxm.yaml, l40s.yaml and rtx_pro_6000_server.yaml at a0cac51
#   [nccl]     github.com/NVIDIA/nccl, src/graph/tuning.cc at 01afd20: rings with the LL128 protocol. The table is
#              older than these GPUs.
#   [nccl964]  github.com/NVIDIA/nccl/issues/964: an all-reduce on 4 A100s takes 688 MB
#   [nccl1685] github.com/NVIDIA/nccl/issues/1685: an all-to-all on 8 H100s takes 3.28 GB
#   [nanochat] github.com/karpathy/nanochat, nanochat/common.py at 03eb9dc
#   [3090]     gpu.spicedreamphone.com/en/gpu/a40-pcie-vs-geforce-rtx-3090
#   [4090]     octo24.com, the data sheet of Inno3D's GeForce RTX 4090 iChill X3
#   [5090]     spheron.network/blog/nvidia-rtx-5090-specs
#   [pro6000]  hmc-tech.com/gpu/nvidia-rtx-pro-6000-blackwell-vs-amd-radeon-pro-duo-polaris
#   [a100]     glennklockwood.com/garden/processors/A100
#   [spark]    dgx-spark.warehack.ing/hardware, and for the bandwidth "Day 3: The DGX Spark Unpacked" on
#              blog.kubesimplify.com
#   [slice]    The kernel times of `python -m benchmarks slice` on one H100, with bf16 state. They are carried over to
#              the other GPUs unmeasured.
#   [link]     Copies between pinned memory and one H100, over PCIe 5. They are carried over likewise.
#   [assumed]  Neither measured nor published.

common:
  # Fractions of the peak rates. Those of GEMMs are net of the time to read weights and write gradients, which the
  # simulator adds as memory traffic.
  dense_efficiency: 0.78  # [slice] 40.3 TFLOP in 54.4 ms, of which 2.4 ms are traffic and launches
  # [slice] 59.4 TFLOP in 95.2 ms (scaled from one layer), of which 24.1 ms are traffic and launches.
  grouped_efficiency: 0.84
  attention_efficiency: 0.39  # [slice] 26.4 TFLOP in 69.2 ms, with backward counted as twice forward
  # [slice] 89.1 TFLOP in 76.6 ms (scaled from one layer), of which 18.6 ms are traffic and launches.
  fp8_efficiency: 0.78  # of twice bf16's rate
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
  has_fp8: true
  unified_memory: false  # whether the GPU's memory is the host's

# Figures that several entries share.
shared:
  pcie4: &pcie4  # [assumed], half of [link]'s, as the lanes have half the rate
    host_in_gb_per_s: 23
    host_out_gb_per_s: 25
    host_both_gb_per_s: 34
  desktop: &desktop
    host_gib: 56  # [assumed], of a machine with 64 GiB
    gpus_per_node: 8  # [assumed], so that the cards of a job are in one machine
    gpus_per_nvlink_domain: 8  # There is no NVLink, and PCIe stands in for it.
    network_gb_per_s: 1.25  # [assumed], 10 Gb/s Ethernet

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
  a100: &a100
    <<: *pcie4  # [aic]
    bf16_tflops: 312  # [aic]
    has_fp8: false
    memory_gib: 80  # [aic]
    memory_gb_per_s: 2039  # [aic], of the SXM form
    gpus_per_node: 8  # [aic]
    gpus_per_nvlink_domain: 8  # [aic], the node
    nvlink_gb_per_s: 300  # [aic]
    network_gb_per_s: 25  # [aic], a 200 Gb/s adapter for each GPU
  a100-40gb:
    <<: *a100
    memory_gib: 40  # [a100]
    memory_gb_per_s: 1555  # [a100]
  l40s:
    <<: *pcie4  # [aic]
    bf16_tflops: 362  # [aic]
    memory_gib: 44.9  # [aic], 46,068 MiB
    memory_gb_per_s: 864  # [aic]
    gpus_per_node: 8  # [aic]
    gpus_per_nvlink_domain: 8  # the node
    nvlink_gb_per_s: 32  # [aic], PCIe
    network_gb_per_s: 50  # [aic]
  l4:
    <<: *pcie4  # [aic]
    bf16_tflops: 121  # [aic]
    memory_gib: 22.4  # [assumed]: the 24 of [aic], less the sixteenth that the L40S lacks of its 48
    memory_gb_per_s: 300  # [aic]
    gpus_per_node: 8  # [aic]
    gpus_per_nvlink_domain: 8  # the node
    nvlink_gb_per_s: 32  # [aic], PCIe
    network_gb_per_s: 25  # [aic]
  rtx-3090:
    <<: [*pcie4, *desktop]  # [3090], PCIe 4.0 x16
    bf16_tflops: 71  # [nanochat]
    has_fp8: false
    memory_gib: 24  # [3090]
    memory_gb_per_s: 936  # [3090]
    nvlink_gb_per_s: 32  # [assumed], PCIe at its full rate, and no bridge
  rtx-4090:
    <<: [*pcie4, *desktop]  # [4090], PCIe 4.0 x16
    bf16_tflops: 165.2  # [nanochat]
    memory_gib: 24  # [4090]
    memory_gb_per_s: 1008  # [4090]
    nvlink_gb_per_s: 32  # [assumed], PCIe at its full rate
  rtx-5090:
    <<: *desktop  # [5090], PCIe 5.0 x16
    bf16_tflops: 209.5  # [nanochat]
    memory_gib: 32  # [5090]
    memory_gb_per_s: 1792  # [5090]
    nvlink_gb_per_s: 64  # [assumed], PCIe at its full rate
  rtx-pro-6000:  # [aic], PCIe 5.0 x16
    bf16_tflops: 503.8  # [pro6000], the Workstation Edition. [aic] has 467.8 for the Server Edition.
    memory_gib: 95.5  # [aic], 97,887 MiB
    memory_gb_per_s: 1792  # [aic]
    gpus_per_node: 8  # [assumed], so that the cards of a job are in one machine
    gpus_per_nvlink_domain: 8  # the node
    nvlink_gb_per_s: 64  # [aic], PCIe
    network_gb_per_s: 50  # [assumed]
  gb10:
    unified_memory: true  # [spark]. So nothing is offloaded, and the host link plays no part.
    bf16_tflops: 125  # [assumed]: an eighth of the 1,000 that [spark] has for sparse FP4, as on the RTX PRO 6000
    memory_gib: 112  # [assumed], what the system leaves of the 128 GB of [spark]
    memory_gb_per_s: 273  # [spark]
    gpus_per_node: 1  # [spark]
    gpus_per_nvlink_domain: 1  # the node
    nvlink_gb_per_s: 25  # unused, with one GPU in a node
    network_gb_per_s: 25  # [spark], a 200 Gb/s port
