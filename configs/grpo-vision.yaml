# GRPO of a vision-language model on a CPU: name a shape's color in one word. One tile is enough for a drawn shape.
output_dir: runs/grpo-vision
model: {name: HuggingFaceTB/SmolVLM-256M-Instruct, freeze_vision: true}
objective: {name: grpo, rewards: exact_match, num_generations: 8, max_completion_length: 8}
data:
  train: configs/data/shapes/questions-train.jsonl
  eval: configs/data/shapes/questions-eval.jsonl
  max_prompt_length: 96
  processor_kwargs: {do_image_splitting: false}
optimizer: {learning_rate: 2e-5}
train: {epochs: 1, batch_size: 2}
