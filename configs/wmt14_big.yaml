# The big model of Vaswani et al. 2017.
extends: wmt14_base
model:
  width: 1024
  heads: 16
  mlp_width: 4096
  dropout: 0.3
optimizer:
  learning_rate: 4.94e-4
train:
  steps: 300000
  average_fraction: 0.02
