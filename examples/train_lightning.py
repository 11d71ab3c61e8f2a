"""Train on digits with a faulty schedule in Lightning, with a fixed limit and with a guard."""

import lightning
import torch
from torch import nn

from clipcore_torch.lightning import GuardCallback
from digits import RATE, compare, rate_factor


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        self.losses = []

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def on_train_batch_end(self, outputs, *_):
        self.losses.append(outputs["loss"])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), RATE, momentum=0.9)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate_factor)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def train(is_guarded, batches, test_x):
    torch.manual_seed(0)
    model = Classifier()
    guard = GuardCallback() if is_guarded else None
    protection = {"callbacks": [guard]} if guard else {"gradient_clip_val": 1.0}
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=1, devices=1, **protection, **quiet)
    trainer.fit(model, ((torch.tensor(x), torch.tensor(y)) for x, y in batches))
    return model.net(torch.tensor(test_x)).detach().numpy(), model.losses, guard


if __name__ == "__main__":
    compare("lightning", train)
