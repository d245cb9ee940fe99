# SFT of gpt-oss-20b with LoRA on v5e-8, which is one VM. Put your own bucket in both paths.
# Each chip keeps 4 of a layer's 32 experts, so none gathers the layer's 1.5 GiB.
output_dir: gs://YOUR-BUCKET/runs/sft-lora-gpt-oss-20b
model: {name: openai/gpt-oss-20b, lora: {rank: 16, alpha: 32}}
objective: {name: sft}
data: {train: gs://YOUR-BUCKET/data/train.jsonl, max_length: 2048, row_length: 2048}
optimizer: {learning_rate: 1e-4, schedule: cosine, warmup_ratio: 0.1}
train: {epochs: 1, batch_size: 128, log_every: 10, save_every: 200}
mesh: {expert: 8}
