# Full DPO of Gemma 2 2B on v5e-8, with the reference held. Put your own bucket in both paths.
output_dir: gs://YOUR-BUCKET/runs/dpo-gemma2-2b
model: {name: google/gemma-2-2b-it}
objective: {name: dpo, beta: 0.1}
data: {train: gs://YOUR-BUCKET/data/train.jsonl, max_length: 6144, row_length: 8192}
optimizer: {learning_rate: 5e-7, schedule: cosine, warmup_ratio: 0.1}
train: {epochs: 1, batch_size: 64, log_every: 10, save_every: 200}
