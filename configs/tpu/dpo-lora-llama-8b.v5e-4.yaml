# DPO of Llama 3.1 8B with LoRA on v5e-4, which is one VM. Put your own bucket in the three paths.
output_dir: gs://YOUR-BUCKET/runs/dpo-lora-llama-8b
model: {name: meta-llama/Llama-3.1-8B-Instruct, lora: {rank: 16, alpha: 32}}
objective: {name: dpo, beta: 0.1}
data: {train: gs://YOUR-BUCKET/data/train.jsonl, eval: gs://YOUR-BUCKET/data/eval.jsonl, max_length: 2048}
optimizer: {learning_rate: 5e-6, schedule: cosine, warmup_ratio: 0.1}
train: {epochs: 1, batch_size: 32, log_every: 10, eval_every: 200, save_every: 200}
