# Full DPO of Qwen3-VL 8B, tower and all, on v6e-16. Put your own bucket in both paths.
output_dir: gs://YOUR-BUCKET/runs/dpo-qwen3-vl-8b
model: {name: Qwen/Qwen3-VL-8B-Instruct}
objective: {name: dpo, beta: 0.1}
data:
  train: gs://YOUR-BUCKET/data/pairs.jsonl
  max_length: 2048
  row_length: 4096
  # An image then takes up to 1,024 tokens.
  processor_kwargs: {max_pixels: 1048576}
optimizer: {learning_rate: 5e-7, schedule: cosine, warmup_ratio: 0.1}
train: {epochs: 1, batch_size: 128, log_every: 10, save_every: 100}
