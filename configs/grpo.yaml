# GRPO on a CPU, on a task that a 135M model can learn in minutes: "Ann is 41 and Bob is 17. How old is Bob?"
# The answer is the last number in 8 tokens, so expect the warning that completions are cut.
output_dir: runs/grpo
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
objective: {name: grpo, rewards: final_number, num_generations: 8, max_completion_length: 8}
data: {train: configs/data/ages-train.jsonl, eval: configs/data/ages-eval.jsonl, max_prompt_length: 64}
optimizer: {learning_rate: 2e-5, schedule: linear}
train: {steps: 16, batch_size: 4}
