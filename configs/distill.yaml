# SmolLM2-360M teaches 135M on a CPU. Only the prompts of the sample data are read: point data.train at your own.
output_dir: runs/distill
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
objective: {name: distill, teacher: HuggingFaceTB/SmolLM2-360M-Instruct, max_completion_length: 24}
data: {train: configs/data/pairs-train.jsonl, eval: configs/data/prompts-eval.jsonl, max_prompt_length: 128}
optimizer: {learning_rate: 3e-5, schedule: linear, warmup_steps: 2}
train: {steps: 10, batch_size: 8, eval_on_start: true}
