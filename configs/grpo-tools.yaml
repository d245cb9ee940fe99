# GRPO with a tool, on a CPU: "What is 965 times 495?" A 135M model can only ask a calculator. Run sft-tools.yaml first.
output_dir: runs/grpo-tools
model: {name: runs/sft-tools/model}
objective:
  name: grpo
  rewards: final_number
  tools: configs/tools/calculator.py:multiply
  max_tool_calling_iterations: 1
  num_generations: 4
  num_generations_eval: 2
  max_completion_length: 80
data: {train: configs/data/products-train.jsonl, eval: configs/data/products-eval.jsonl, max_prompt_length: 64}
optimizer: {learning_rate: 3e-5, schedule: linear}
train: {steps: 10, batch_size: 4}
