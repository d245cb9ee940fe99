# Full SFT of Llama 3.1 8B on v6e-8, which is one VM. Put your own bucket in both paths.
output_dir: gs://YOUR-BUCKET/runs/sft-llama-8b
model: {name: meta-llama/Llama-3.1-8B-Instruct}
objective: {name: sft}
data: {train: gs://YOUR-BUCKET/data/train.jsonl, max_length: 4096, row_length: 8192}
optimizer: {learning_rate: 1e-5, schedule: cosine, warmup_ratio: 0.1}
train: {epochs: 1, batch_size: 128, log_every: 10, save_every: 200}
