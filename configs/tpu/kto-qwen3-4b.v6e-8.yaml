# Full KTO of Qwen3 4B on v6e-8, with the reference held. Put your own bucket in both paths.
output_dir: gs://YOUR-BUCKET/runs/kto-qwen3-4b
model: {name: Qwen/Qwen3-4B}
objective: {name: kto, beta: 0.1}
data: {train: gs://YOUR-BUCKET/data/train.jsonl, max_length: 2048, row_length: 4096}
optimizer: {learning_rate: 1e-6, schedule: cosine, warmup_ratio: 0.1}
train: {epochs: 1, batch_size: 128, log_every: 10, save_every: 200}
