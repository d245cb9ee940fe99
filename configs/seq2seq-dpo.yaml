# DPO of an encoder-decoder on a CPU, which prefers Romanian's familiar "you" to the polite one.
# The sample data is model-written: point data.train and data.eval at your own.
output_dir: runs/seq2seq-dpo
model: {name: google/flan-t5-small}
# Without the sft term, the chosen translations become less likely too.
objective: {name: dpo, loss_type: [sigmoid, sft]}
data:
  train: configs/data/en-ro-pairs-train.jsonl
  eval: configs/data/en-ro-pairs-eval.jsonl
  prefix: "translate English to Romanian: "
  max_source_length: 48
  max_target_length: 32
optimizer: {learning_rate: 1e-4}
train: {epochs: 2, batch_size: 4}
