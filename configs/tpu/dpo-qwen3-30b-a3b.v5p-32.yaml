# Full DPO of Qwen3 30B-A3B on v5p-32 (16 chips), with the reference held. Put your own bucket in both paths.
output_dir: gs://YOUR-BUCKET/runs/dpo-qwen3-30b-a3b
model: {name: Qwen/Qwen3-30B-A3B-Thinking-2507}
objective: {name: dpo, beta: 0.1}
data: {train: gs://YOUR-BUCKET/data/train.jsonl, max_length: 4096, row_length: 8192}
optimizer: {learning_rate: 5e-7, schedule: cosine, warmup_ratio: 0.1}
train: {epochs: 1, batch_size: 128, log_every: 10, save_every: 100}
mesh: {expert: 4}
