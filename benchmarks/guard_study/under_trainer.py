"""A run of the study under Hugging Face's Trainer, which accumulates two micro-batches a step."""

import tempfile

import torch

import clipcore_torch
from guard_study.runs import held_out_error, outcome


def train_under_trainer(task, trouble, protect, seed):
    """As `train`, for a causal language model. A default guard comes as its callback."""
    from transformers import PrinterCallback, Trainer, TrainingArguments

    from clipcore_torch.transformers import GuardCallback

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    generator = torch.Generator().manual_seed(seed)
    model = task.model()
    before = held_out_error(task, model)
    (optimizer,) = task.optimizers(model, task.rate * trouble.rate, 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, trouble.schedule_of(task))
    is_guard = protect is clipcore_torch.Guard
    protection = GuardCallback() if is_guard else protect([optimizer], model)
    batches = [task.data().batch(generator, False)[0] for _ in range(task.steps)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=task.steps,
            per_device_train_batch_size=len(batches[0]) // 2,
            gradient_accumulation_steps=2,
            max_grad_norm=1.0 if is_guard else 0.0,
            seed=seed,
            use_cpu=True,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        trainer = Trainer(
            model.body,
            arguments,
            train_dataset=[{"input_ids": row, "labels": row} for row in torch.cat(batches)],
            optimizers=(optimizer, schedule),
            callbacks=[protection] if is_guard else [],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return outcome(before, held_out_error(task, model), [protection])
