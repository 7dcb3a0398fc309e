# Conversations in JSON Lines, with the loss on the assistant's turns:
# transformer train chat init_from=HuggingFaceTB/SmolLM2-135M-Instruct data.train=chats.jsonl
extends: language_model
task: chat
model:
  max_length: 1024
