# For `headrace plan benchmarks/frontier.yaml --hardware gb300`.
model: benchmarks/deepseek-v4-pro-30.json
nproc: 256
ep: 64
gtp: 64
egtp: 4
exchange: peer
matmul: mxfp8
mtp_loss_weight: 0.1
seq_len: 4096
global_batch_size: 512
micro_batch_size: 2
