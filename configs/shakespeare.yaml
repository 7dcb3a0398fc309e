# Shakespeare by character, within the budget of nanoGPT's recipe for a CPU.
extends: language_model
data:
  dataset: shakespeare
  separate_documents: false
tokenizer:
  kind: character
model:
  max_length: 64
  width: 128
  decoder_layers: 4
  heads: 4
  mlp_width: 344
  dropout: 0
optimizer:
  learning_rate: 5e-3
  muon_learning_rate: 2e-2
  warmup_steps: 15
train:
  batch_size: 12
  steps: 2000
  validate_every: 500
