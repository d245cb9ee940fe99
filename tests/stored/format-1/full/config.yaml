output_dir: full
model:
  name: model
  revision: null
  dtype: auto
  chat_template_path: null
  lora: null
  adapter: null
  freeze_vision: false
  from_scratch: false
objective:
  name: dpo
  beta: 0.1
  loss_type:
  - sigmoid
  loss_weights: null
  label_smoothing: 0.0
  f_divergence_type: reverse_kl
  f_alpha_divergence_coef: 0.5
  discopop_tau: 0.05
  simpo_gamma: 0.5
  cpo_alpha: 1.0
  orpo_completion_only: false
  layout: shared_prompt
  precompute_ref_log_probs: false
data:
  train: texts.jsonl
  eval: null
  eval_fraction: null
  columns: {}
  skip_bad_rows: false
  shuffle: true
  max_length: 32
  max_prompt_length: null
  row_length: null
  packing: true
  image_length_mode: total
  if_images_too_long: refuse
  processor_kwargs: {}
  max_image_pixels: 50000000
  max_source_length: 512
  max_target_length: 128
  length_buckets: []
  prefix: ''
  src_lang: null
  tgt_lang: null
  add_prefix_space: false
optimizer:
  name: adamw
  learning_rate: 0.01
  schedule: cosine
  warmup_steps: 1
  weight_decay: 0.1
  max_grad_norm: 1.0
  adam_beta1: 0.9
  adam_beta2: 0.999
  adam_epsilon: 1.0e-08
train:
  steps: 6
  epochs: null
  batch_size: 4
  seed: 1
  microbatch_size: null
  remat: auto
  log_every: 1
  eval_every: null
  save_every: 500
  keep_checkpoints: 2
  max_nonfinite_steps: 3
  profile_steps: null
  cache_dir: null
mesh:
  data: 1
  fsdp: 1
  tensor: 1
