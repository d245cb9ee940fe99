# A reward model on a CPU. The sample data is model-written: point data.train and data.eval at your own.
output_dir: runs/reward
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
objective: {name: reward, center_rewards_coefficient: 0.01}
data: {train: configs/data/pairs-train.jsonl, eval: configs/data/pairs-eval.jsonl, max_length: 512}
optimizer: {learning_rate: 2e-5}
train: {steps: 18, batch_size: 4}
