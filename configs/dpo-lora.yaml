# DPO with LoRA on a CPU. The run writes the adapter for PEFT, and the merged model.
output_dir: runs/dpo-lora
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 16, alpha: 32}}
objective: {name: dpo, beta: 0.1}
data: {train: configs/data/pairs-train.jsonl, eval: configs/data/pairs-eval.jsonl, max_length: 512}
optimizer: {learning_rate: 2e-4}
train: {steps: 18, batch_size: 4, save_every: 10}
