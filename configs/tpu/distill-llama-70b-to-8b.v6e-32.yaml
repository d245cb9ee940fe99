# Llama 3.1 70B teaches 8B on its own samples, on v6e-32. Put your own bucket in both paths.
output_dir: gs://YOUR-BUCKET/runs/distill-llama-70b-to-8b
model: {name: meta-llama/Llama-3.1-8B-Instruct}
objective: {name: distill, teacher: meta-llama/Llama-3.1-70B-Instruct, beta: 1.0, max_completion_length: 512}
data: {train: gs://YOUR-BUCKET/data/prompts.jsonl, max_prompt_length: 512, row_length: 4096}
optimizer: {learning_rate: 2e-6, schedule: cosine, warmup_steps: 10}
train: {epochs: 1, batch_size: 256, save_every: 50}
