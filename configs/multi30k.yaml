# English to German on the lower-cased, tokenised Multi30k, on which published scores are given.
extends: translate
data:
  dataset: multi30k/tok
  source: en
  target: de
  row_length: 64
tokenizer:
  vocab_size: 8000
model:
  width: 128
  encoder_layers: 4
  decoder_layers: 4
  heads: 4
  mlp_width: 320
  dropout: 0.12
optimizer:
  learning_rate: 7e-3
  muon_learning_rate: 1.5e-2
  weight_decay: 0.15
train:
  consistency: 1.5
  batch_size: 32
  epochs: 20
decode:
  bleu_tokenizer: none
