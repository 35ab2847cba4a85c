"""Fine-tune SmolLM2 on packed chats mixed with text. finetune_chats.toml says how to prepare them.

python examples/finetune_chats.py examples/finetune_chats.toml HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys

from transformers import AutoModelForCausalLM, TrainingArguments

import feedline

model = AutoModelForCausalLM.from_pretrained(sys.argv[2], dtype="float32")
args = TrainingArguments("runs/chats", per_device_train_batch_size=2, eval_on_start=True)
trainer = feedline.LoaderTrainer(model, args, recipe=sys.argv[1])
trainer.train()  # until the recipe's max_epochs
print(trainer.evaluate())  # as at the start, the held-out loss of each source
trainer.save_model()
