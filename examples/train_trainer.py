"""Fine-tunes a tiny language model with Hugging Face's Trainer. docs/how-to/trainer.md finds its one bad sample."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(0)
samples = [{"input_ids": words, "labels": words.clone()} for words in torch.randint(0, 50, (30, 8))]
samples[7]["labels"][:] = -100  # Truncation has cut off the whole answer, so no label is left.

config = GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
arguments = TrainingArguments(
    "output",
    per_device_train_batch_size=1,
    num_train_epochs=1,
    logging_steps=1,
    save_steps=10,
    report_to="tensorboard",
    use_cpu=True,
)
Trainer(GPT2LMHeadModel(config), arguments, train_dataset=samples).train()
