# Pretraining of a small DeepSeek-V4 with MTP, Muon and MXFP8, on one H100. Run it from the root of the clone.
#   headrace plan recipes/deepseek-v4.yaml --hardware h100
#   headrace train recipes/deepseek-v4.yaml --data corpus.bin
# Set the config's vocab_size and token ids to the corpus's, and give its --tokenizer for the export.
model: recipes/deepseek-v4.json
output_dir: runs/deepseek-v4
seq_len: 4096  # Up to 4 * index_topk tokens, attention takes every compressed key, whatever the untrained indexer says.
global_batch_size: 64
token_budget: 10B
weight_format: mxfp8  # On Blackwell, add `matmul: mxfp8`. An H100 would emulate those GEMMs.
optimizer: muon
learning_rate: 6e-4
lr_scheduler: wsd
warmup_steps: 200
min_lr_ratio: 0.1
weight_decay: 0.1
mtp_loss_weight: 0.3
z_loss_coef: 1e-4
router_bias_rate: 1e-3
aux_loss_coef: 1e-4
eval_split: 0.0005
eval_steps: 500
save_steps: 1000
save_total_limit: 2
