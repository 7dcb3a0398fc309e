# An LSTM on the data of `multi30k`. Give it attention with model.recurrent_attention=additive.
extends: multi30k
model:
  family: recurrent
  cell: lstm
  width: 256
  encoder_layers: 2
  decoder_layers: 2
  heads: 1
  positions: none
  dropout: 0.2
optimizer:
  learning_rate: 5e-3
  muon_learning_rate: 1e-2
train:
  consistency: 0
