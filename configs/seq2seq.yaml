# Translation with Flan-T5 on a CPU. The sample data is model-written: point data.train at your own folder.
output_dir: runs/seq2seq
model: {name: google/flan-t5-small}
objective: {name: seq2seq}
data:
  train: configs/data/en-ro
  prefix: "translate English to Romanian: "
  max_source_length: 128
  max_target_length: 128
  length_buckets: [[24, 24], [64, 80]]
# This rate suits a few passes over a tiny corpus. Start lower on a real one: the default is 5e-5.
optimizer: {learning_rate: 5e-4, schedule: linear, warmup_steps: 3}
train: {epochs: 3, batch_size: 16, microbatch_size: 8}
