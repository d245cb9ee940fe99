# GRPO of Qwen3.5 9B on GSM8K, on v6e-16. Put your own bucket in both paths.
# Each completion that is sampled at once holds 49 MiB of recurrent state, three times over.
output_dir: gs://YOUR-BUCKET/runs/grpo-gsm8k-qwen3.5-9b
model: {name: Qwen/Qwen3.5-9B}
objective: {name: grpo, rewards: final_number, num_generations: 8, max_completion_length: 512, epsilon_high: 0.28}
data:
  train: gs://YOUR-BUCKET/gsm8k/train.jsonl
  max_prompt_length: 256
  row_length: 4608
  chat_template_kwargs: {enable_thinking: false}
optimizer: {learning_rate: 1e-6, warmup_steps: 10}
train: {epochs: 2, batch_size: 32, save_every: 20}
