# GRPO with LoRA on Granite 3.1 1B-A400M, for GSM8K's word problems, on one 24 GB card.
# Start it in the repository's root, where its reward is. The data may also be openai/gsm8k:main, from the hub.
#   headrace plan recipes/gsm8k.yaml --hardware rtx-4090 --gpu-memory 22GiB
#   headrace train recipes/gsm8k.yaml --data train.jsonl
# Qwen3-30B-A3B fits the same card, with 17 GiB of free host memory and these flags:
#   --model Qwen/Qwen3-30B-A3B --weight-format nvfp4 --chat-template-kwargs '{"enable_thinking": false}'
model: ibm-granite/granite-3.1-1b-a400m-instruct
output_dir: runs/gsm8k-grpo
objective: grpo
reward: examples/gsm8k_reward.py:correct
lora_rank: 8
learning_rate: 5e-5  # The default was chosen on short runs, and an epoch here has over 900 steps.
eval_split: 0.02
eval_steps: 50
keep_best: true
save_steps: 50
save_total_limit: 2
