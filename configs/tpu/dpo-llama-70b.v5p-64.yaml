# Full DPO of Llama 3.1 70B on v5p-64 (32 chips), with the reference held. Put your own bucket in both paths.
output_dir: gs://YOUR-BUCKET/runs/dpo-llama-70b
model: {name: meta-llama/Llama-3.1-70B-Instruct}
objective: {name: dpo, beta: 0.1}
data: {train: gs://YOUR-BUCKET/data/train.jsonl, max_length: 4096, row_length: 8192}
optimizer: {learning_rate: 5e-7, schedule: cosine, warmup_ratio: 0.1}
train: {epochs: 1, batch_size: 256, log_every: 10, save_every: 100}
