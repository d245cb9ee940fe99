# A reward model from all weights of Qwen3 4B on v5e-8. Put your own bucket in both paths.
output_dir: gs://YOUR-BUCKET/runs/reward-qwen3-4b
model: {name: Qwen/Qwen3-4B}
objective: {name: reward, center_rewards_coefficient: 0.01}
data: {train: gs://YOUR-BUCKET/data/train.jsonl, max_length: 2048, row_length: 4096}
optimizer: {learning_rate: 5e-6, schedule: cosine, warmup_steps: 50}
train: {epochs: 1, batch_size: 128, log_every: 10, save_every: 200}
