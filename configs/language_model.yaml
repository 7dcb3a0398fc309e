# Your own text: transformer train language_model data.train=book.txt
# The vocabulary, the model's size, dropout, the batch and the epochs suit the amount of text.
task: language_model
model:
  max_length: 256
  positions: rotary
  norm: rms
  activation: silu
  gated_mlp: true
  bias: false
