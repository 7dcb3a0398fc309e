# A plain tanh RNN, as wide as gives it the parameters of `multi30k_lstm`.
extends: multi30k_lstm
model:
  cell: rnn
  width: 384
