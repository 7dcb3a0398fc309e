# Masked-word pretraining on BANKING77's questions, or on your own lines with data.train=text.txt
# The vocabulary, the model's size, the batch and the epochs suit the size of the data.
task: masked_words
data:
  dataset: banking77
model:
  positions: rotary
  activation: gelu
  token_types: 2  # For a classifier of pairs that starts from this model.
