# GRPO on GSM8K, on a CPU. A 135M model does not learn it in minutes: configs/tpu/ has recipes of a useful size.
# Fetch train.jsonl and test.jsonl from github.com/openai/grade-school-math into gsm8k/; they are read as they are. Then:
#   head -n 16 gsm8k/test.jsonl > gsm8k/held-out.jsonl
output_dir: runs/grpo-gsm8k
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
objective: {name: grpo, rewards: final_number, num_generations: 4, max_completion_length: 128, eval_temperature: 0}
data: {train: gsm8k/train.jsonl, eval: gsm8k/held-out.jsonl, max_prompt_length: 256}
optimizer: {learning_rate: 5e-6}
train: {steps: 4, batch_size: 4}
