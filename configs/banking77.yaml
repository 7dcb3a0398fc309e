# Customers' questions to a bank, in 77 classes. Add init_from=MODEL to start from a pretrained one.
extends: classify
data:
  dataset: banking77
