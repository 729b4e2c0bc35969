#!/usr/bin/env bash
# Starts one torchrun on each node, with the arguments of `headrace train`. This script has not run on a cluster.
#   sbatch --nodes 2 recipes/slurm.sh recipes/qwen3-30b-8gpu.yaml --data chats.jsonl
#SBATCH --job-name=headrace
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@600
set -euo pipefail

# Slurm sends SIGTERM ten minutes before the time limit, and the ranks save. By default torchrun kills them after 30 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# --nproc counts the ranks of all nodes, and replaces a run file's.
srun --cpus-per-task "$SLURM_CPUS_ON_NODE" --kill-on-bad-exit \
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m headrace train "$@" --nproc $((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE)) --resume
