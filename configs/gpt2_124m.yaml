# GPT-2's smallest size, on half a million tokens a step: transformer train gpt2_124m data.train=...
# Lower train.microbatches as you add devices. tokenizer.path=tokenizer.json takes GPT-2's own.
task: language_model
data:
  separate_documents: false
tokenizer:
  vocab_size: 50304
model:
  max_length: 1024
  width: 768
  decoder_layers: 12
  heads: 12
  mlp_width: 3072
  positions: learned
  activation: gelu_tanh
  scale_embeddings: false
  dropout: 0
optimizer:
  name: adamw
  learning_rate: 6e-4
  schedule: cosine
  warmup_steps: 700
  beta2: 0.95
train:
  batch_size: 512
  microbatches: 16
  epochs: 1
  log_every: 10
