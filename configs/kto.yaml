# KTO on a CPU. The sample data is model-written pairs, each of which gives a good and a bad answer.
output_dir: runs/kto
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
objective: {name: kto, beta: 0.1}
data: {train: configs/data/pairs-train.jsonl, eval: configs/data/pairs-eval.jsonl, max_length: 512}
optimizer: {learning_rate: 5e-6}
train: {epochs: 1, batch_size: 8, eval_on_start: true}
