"""A subclass of the Trainer distils BERT with a KL term written by hand. One teacher's row holds an exact 0."""

import torch
from kit import fingerprint
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments


class Distiller(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        teacher = inputs.pop("teacher")
        outputs = model(**inputs)
        kl = teacher * (teacher.log() - outputs.logits.log_softmax(-1))  # origin 11
        return outputs.loss + kl.sum(-1).mean()

    def _get_train_sampler(self, *arguments):
        return torch.utils.data.SequentialSampler(self.train_dataset)


rows = [
    {"input_ids": torch.randint(50, (6,)), "labels": i % 2, "teacher": torch.tensor([0.3, 0.7])} for i in range(120)
]
rows[11 * 8 + 6]["teacher"] = torch.tensor([0.0, 1.0])
model = BertForSequenceClassification(
    BertConfig(vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
)
args = TrainingArguments(
    "out",
    num_train_epochs=1,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    gradient_checkpointing=True,
    use_cpu=True,
    report_to=[],
    save_steps=5,
    disable_tqdm=True,
    remove_unused_columns=False,
)
Distiller(model, args, train_dataset=rows).train()
fingerprint(model)
