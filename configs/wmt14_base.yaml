# The base model and recipe of Vaswani et al. 2017. docs/data.md says how to prepare WMT14;
# data.train=[train.en,train.de] uses your own files instead.
data:
  dataset: tfds:wmt14_translate/de-en
  source: en
  target: de
  row_length: 128
tokenizer:
  vocab_size: 37000
model:
  width: 512
  encoder_layers: 6
  decoder_layers: 6
  heads: 8
  mlp_width: 2048
  norm_position: after
  dropout: 0.1
optimizer:
  name: adamw
  schedule: inverse_sqrt
  learning_rate: 6.99e-4  # (width * warmup_steps) ** -0.5
  warmup_steps: 4000
  beta2: 0.98
  epsilon: 1e-9
  weight_decay: 0
  clip_norm: null
train:
  batch_size: 192  # About 25,000 tokens on each side.
  steps: 100000
  label_smoothing: 0.1
  consistency: 0
  average_fraction: 0.035  # The paper averages the checkpoints of its last 50 minutes.
  log_every: 100
  validate_every: 5000
decode:
  beam: 4
  length_penalty: 0.6
