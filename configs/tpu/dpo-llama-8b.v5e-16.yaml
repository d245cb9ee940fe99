# Full DPO of Llama 3.1 8B on v5e-16, with the reference held. Put your own bucket in the three paths.
output_dir: gs://YOUR-BUCKET/runs/dpo-llama-8b
model: {name: meta-llama/Llama-3.1-8B-Instruct}
objective: {name: dpo, beta: 0.1}
data:
  train: gs://YOUR-BUCKET/data/train.jsonl
  eval: gs://YOUR-BUCKET/data/eval.jsonl
  max_length: 4096
  row_length: 6144
optimizer: {learning_rate: 5e-7, schedule: cosine, warmup_ratio: 0.1}
train: {epochs: 1, batch_size: 128, log_every: 10, eval_every: 50, save_every: 50}
