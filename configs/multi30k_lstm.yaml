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
optimizer:
  learning_rate: 5e-3
