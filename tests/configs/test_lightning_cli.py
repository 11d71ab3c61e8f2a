import lightning
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

from configs import common, harming

COMMAND = "python -m configs.test_lightning_cli fit --config config.yaml"


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(8, 1)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(400, 8), batch_size=8)

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

    def on_after_backward(self):
        harming.spoil_a_gradient(self, self.global_step)

    def on_train_batch_end(self, *_):
        harming.spoil_the_weights(self, self.global_step)


def guard_from(monkeypatch, **arguments):
    monkeypatch.setattr("sys.argv", ["train"])
    guard = {"class_path": "clipcore_torch.lightning.GuardCallback", "init_args": arguments}
    config = ["--config", yaml.safe_dump({"trainer": {"callbacks": [guard]}})]
    cli = LightningCLI(Regression, args=config, run=False, seed_everything_default=0)
    return cli.trainer.callbacks[0]


def test_the_guard_skips_and_rolls_back_and_its_saved_config_runs_again(tmp_path):
    config = common.from_the_page("LightningCLI")
    config["trainer"].update(max_steps=harming.STEPS, log_every_n_steps=1, accelerator="cpu")
    config["trainer"]["logger"] = {"class_path": "CSVLogger", "init_args": {"save_dir": "."}}
    common.run(COMMAND, tmp_path, {**config, "seed_everything": 0})
    again = COMMAND.replace("config.yaml", "lightning_logs/version_0/config.yaml")
    common.run(again, tmp_path, {})
    for version in ("version_0", "version_1"):
        folder = tmp_path / "lightning_logs" / version
        checkpoint = torch.load(*folder.glob("checkpoints/*.ckpt"))
        header, *_, last = (folder / "metrics.csv").read_text().splitlines()
        row = dict(zip(header.split(","), map(float, last.split(",")), strict=True))
        saved = checkpoint["callbacks"]["clipcore.Guard"]
        common.assert_was_guarded(saved, row, checkpoint["state_dict"])


@pytest.mark.parametrize("recover", [False, {"every": "auto", "folder": "snapshots"}])
def test_text_that_looks_like_yaml_stays_a_rule(recover, monkeypatch):
    rule = "partition({'*.bias': clip_norm(1.5)})"
    guard = guard_from(monkeypatch, rule=rule, recover=recover)
    assert repr(guard) == f"GuardCallback(monitor({rule}))"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"rule": "zclipp()"}, "did you mean zclip"), ({"recover": {"rate_cut": 2}}, "rate_cut must")],
)
def test_a_wrong_setting_stops_the_run(arguments, message, monkeypatch):
    with pytest.raises(ValueError, match=message):
        guard_from(monkeypatch, **arguments)


if __name__ == "__main__":
    LightningCLI(Regression)
