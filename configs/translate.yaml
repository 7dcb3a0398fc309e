# Your own parallel text: transformer train translate data.train=[train.en,train.fr]
# The vocabulary, the model's size, dropout, the batch and the epochs suit the size of the corpus.
model:
  positions: rotary
  norm: rms
  activation: silu
  gated_mlp: true
  bias: false
train:
  label_smoothing: 0.1
  average_fraction: 0.1
