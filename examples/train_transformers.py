"""Train on digits with a faulty schedule in Hugging Face's Trainer, with and without a guard."""

import tempfile

import torch
from torch import nn
from transformers import PrinterCallback, Trainer, TrainingArguments

from clipcore_torch.transformers import GuardCallback
from digits import RATE, compare, rate_factor


class Classifier(nn.Sequential):
    def forward(self, x, labels=None):
        logits = super().forward(x)
        return logits if labels is None else {"loss": nn.functional.cross_entropy(logits, labels)}


class Rows(torch.utils.data.IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        for x, y in self.batches:
            yield from ({"x": row, "labels": label} for row, label in zip(x, y, strict=True))


def train(is_guarded, batches, test_x):
    torch.manual_seed(0)
    model = Classifier(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_factor)
    guard = GuardCallback() if is_guarded else None  # Without one, the Trainer clips at 1.0.
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=len(batches),
            per_device_train_batch_size=64,
            save_strategy="no",
            logging_steps=1,
            disable_tqdm=True,
            report_to=[],
        )
        trainer = Trainer(
            model,
            arguments,
            train_dataset=Rows(batches),
            optimizers=(optimizer, schedule),
            callbacks=[guard] if guard else [],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history[:-1]]
    return model.cpu()(torch.tensor(test_x)).detach().numpy(), losses, guard


if __name__ == "__main__":
    compare("transformers", train)
