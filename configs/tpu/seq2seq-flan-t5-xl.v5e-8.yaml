# Full tuning of Flan-T5 XL for translation on v5e-8, which is one VM. The sample data is model-written:
# set data.train to a folder of your own train.source, train.target, val.source and val.target.
# Put your own bucket in output_dir: three checkpoints of 32 GiB would fill the VM's disk.
output_dir: gs://YOUR-BUCKET/runs/seq2seq-flan-t5-xl
model: {name: google/flan-t5-xl}
objective: {name: seq2seq, label_smoothing: 0.1, generation_config: {num_beams: 4}}
data:
  train: configs/data/en-ro
  prefix: "translate English to Romanian: "
  max_source_length: 256
  max_target_length: 256
  length_buckets: [64, 128]
optimizer: {learning_rate: 1e-4, schedule: linear}
train: {epochs: 1, batch_size: 128, microbatch_size: 8, log_every: 10}
