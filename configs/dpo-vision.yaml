# DPO of a vision-language model on a CPU. One tile is enough for a drawn shape: 67 tokens in place of 862.
output_dir: runs/dpo-vision
model: {name: HuggingFaceTB/SmolVLM-256M-Instruct, freeze_vision: true}
# Without the sft term, the chosen answers become less likely too.
objective: {name: dpo, beta: 0.1, loss_type: [sigmoid, sft]}
data:
  train: configs/data/shapes/pairs-train.jsonl
  eval: configs/data/shapes/pairs-eval.jsonl
  max_length: 128
  processor_kwargs: {do_image_splitting: false}
optimizer: {learning_rate: 1e-5}
train: {epochs: 1, batch_size: 2}
