# LoRA on gpt-oss-20b, on a desktop with one 16 GB card. Its experts stay in MXFP4, and the export has them in bf16.
# No 16 GB card is built in, so this plans for an RTX 4090 with less memory.
#   headrace plan recipes/gpt-oss-20b-lora.yaml --hardware rtx-4090 --gpu-memory 15GiB
#   headrace train recipes/gpt-oss-20b-lora.yaml --data chats.jsonl
model: openai/gpt-oss-20b
output_dir: runs/gpt-oss-20b-lora
lora_rank: 16
optimizer_state: bf16
eval_split: 0.02
save_steps: 100
save_total_limit: 2
