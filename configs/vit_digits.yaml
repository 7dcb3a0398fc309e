# Handwritten digits of 8 by 8 pixels. It needs scikit-learn, and no download.
extends: classify_images
data:
  dataset: digits
  flip: false
model:
  image_size: 8
  patch_size: 4
  channels: 1
