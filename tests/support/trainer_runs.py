"""torch_training's problem in each trainer. Every optimizer step takes two micro-batches."""

import torch
from torch import nn
from torch.utils.data import DataLoader

from torch_training import adamw, loss_of, make_model


def lightning_run(folder, data, callbacks, build=adamw, resume=None, shard=None, **options):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = make_model()

        def configure_model(self):
            if shard:
                shard(self)

        def training_step(self, batch):
            with torch.autocast("cpu", enabled=False):
                return loss_of(self.net, batch)

        def configure_optimizers(self):
            return build(self.net)

    options = {
        "accumulate_grad_batches": 2,
        "accelerator": "cpu",
        "log_every_n_steps": 1,
        **options,
    }
    trainer = lightning.Trainer(
        callbacks=callbacks,
        max_epochs=1,
        logger=lightning.pytorch.loggers.CSVLogger(folder, version=0),
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    model = Model()
    if resume:
        trainer.fit_loop.max_epochs = 2
    trainer.fit(model, DataLoader(data.flatten(0, 1), batch_size=2), ckpt_path=resume)
    return model, trainer


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = make_model()

    def forward(self, rows):
        return {"loss": loss_of(self.net, rows)}


def hugging_face_trainer(folder, data, callbacks, **options):
    import transformers

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    options = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0,
        "use_cpu": True,
        "report_to": [],
        "save_steps": 6,
        "logging_steps": 1,
        "lr_scheduler_type": "constant",
        "weight_decay": 0.0,
        **options,
    }
    arguments = transformers.TrainingArguments(
        str(folder), num_train_epochs=1, disable_tqdm=True, **options
    )
    return InOrder(
        WithLoss(),
        arguments,
        train_dataset=[{"rows": row} for row in data.flatten(0, 1)],
        callbacks=callbacks,
        optimizer_cls_and_kwargs=(torch.optim.AdamW, {"lr": 0.05}),
    )
