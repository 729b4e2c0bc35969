# LoRA on Qwen3.5-35B-A3B, on a desktop with one 24 GB card. The frozen experts are quantised to NVFP4.
#   headrace plan recipes/qwen3.5-35b-lora.yaml --hardware rtx-4090 --gpu-memory 22GiB
#   headrace train recipes/qwen3.5-35b-lora.yaml --data chats.jsonl
model: Qwen/Qwen3.5-35B-A3B
output_dir: runs/qwen3.5-35b-lora
weight_format: nvfp4
lora_rank: 8
lora_targets: [attention, experts, mlp]
optimizer_state: bf16
eval_split: 0.02
save_steps: 100
save_total_limit: 2
