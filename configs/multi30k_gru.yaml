# A GRU, as wide as gives it the parameters of `multi30k_lstm`.
extends: multi30k_lstm
model:
  cell: gru
  width: 280
