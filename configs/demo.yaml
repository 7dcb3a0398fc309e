# English to French, on sentences generated from a small grammar. It needs no download.
extends: translate
data:
  dataset: grammar
model:
  width: 64
  encoder_layers: 2
  decoder_layers: 2
  heads: 4
  mlp_width: 128
  dropout: 0
optimizer:
  learning_rate: 1e-2
  muon_learning_rate: 2e-2
  warmup_steps: 30
train:
  batch_size: 16
  steps: 600
  validate_every: 200
