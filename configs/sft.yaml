# SFT on a CPU. The sample data is model-written: point data.train and data.eval at your own.
output_dir: runs/sft
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
objective: {name: sft}
data: {train: configs/data/chats.jsonl, eval: configs/data/chats-eval.jsonl, max_length: 512}
optimizer: {learning_rate: 1e-4, schedule: linear}
train: {epochs: 1, batch_size: 4}
