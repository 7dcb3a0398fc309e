# Your own labelled texts or pairs: transformer train classify data.train=reviews.csv
# The vocabulary, the model's size, the batch and the epochs suit the size of the data.
task: classification
model:
  positions: rotary
  activation: gelu
train:
  label_smoothing: 0.1
  best_by: accuracy
