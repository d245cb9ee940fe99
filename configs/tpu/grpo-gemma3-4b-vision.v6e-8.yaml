# GRPO of Gemma 3 4B with images and a frozen tower, on v6e-8. Put your own bucket in both paths.
output_dir: gs://YOUR-BUCKET/runs/grpo-gemma3-4b-vision
model: {name: google/gemma-3-4b-it, vision: true, freeze_vision: true}
objective: {name: grpo, rewards: exact_match, num_generations: 8, max_completion_length: 256}
data: {train: gs://YOUR-BUCKET/data/questions.jsonl, max_prompt_length: 512, row_length: 2560}
optimizer: {learning_rate: 1e-6, warmup_steps: 10}
train: {epochs: 1, batch_size: 32, save_every: 50}
