# Full SFT of Gemma 4 E4B on text, on v6e-8, which is one VM. Put your own bucket in both paths.
output_dir: gs://YOUR-BUCKET/runs/sft-gemma4-e4b
model: {name: google/gemma-4-E4B-it}
objective: {name: sft}
data: {train: gs://YOUR-BUCKET/data/train.jsonl, max_length: 4096, row_length: 4096}
optimizer: {learning_rate: 1e-5, schedule: cosine, warmup_ratio: 0.1}
train: {epochs: 1, batch_size: 128, log_every: 10, save_every: 200}
