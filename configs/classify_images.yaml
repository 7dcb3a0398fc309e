# Your own pictures, in one subfolder for each class: transformer train classify_images data.train=photos
# The model's size, the batch and the epochs suit the number of pictures.
task: image_classification
model:
  image_size: 64
  patch_size: 8
  positions: learned
  activation: gelu
  scale_embeddings: false
  pooling: first
