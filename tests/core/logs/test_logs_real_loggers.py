"""Logs that Lightning and Keras write with clipcore's callbacks. The gradients are known."""

import numpy as np
import pytest

import clipcore
from clipcore._logs import read_log

# The loss is a weight times the input, so each input is its step's gradient.
NORMS = [0.5, 0.25, 8.0, 0.75, 3.0, 0.125]
RULE = clipcore.chain(clipcore.clip_norm(2.0), clipcore.clip_norm(1.0))


def test_lightnings_csv_and_event_files_give_the_norms(tmp_path):
    import lightning
    import torch
    from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

    from clipcore_torch.lightning import ClipCallback

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            self.log("loss", loss := (self.weight * batch).sum(), on_epoch=True, batch_size=1)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    lightning.Trainer(
        accelerator="cpu",
        logger=[CSVLogger(tmp_path / "csv"), TensorBoardLogger(tmp_path / "events")],
        callbacks=[ClipCallback(RULE), ClipCallback(clipcore.zclip())],
        max_epochs=2,
        log_every_n_steps=1,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    ).fit(Model(), torch.utils.data.DataLoader(torch.tensor(NORMS)))
    for folder in ("csv", "events"):
        log = read_log(str(tmp_path / folder))
        assert (log.column, log.norms.tolist()) == ("clip/norm", NORMS * 2)
        assert log.steps.tolist() == list(range(12))
    second = read_log(str(tmp_path / "csv"), "clip_2/norm")
    np.testing.assert_allclose(second.norms, np.minimum(NORMS * 2, 1), rtol=1e-5)


@pytest.mark.parametrize("per_batch", [False, True])
def test_keras_csv_console_and_event_files_give_the_norms(tmp_path, capsys, per_batch):
    import keras

    import clipcore_keras as adapter

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    optimizer = adapter.ClippedOptimizer(keras.optimizers.SGD(), gradient_transformers=[RULE])
    model.compile(optimizer, lambda _, output: output, run_eagerly=True)
    x = np.array(NORMS)[:, None]
    callbacks = [
        adapter.ClipMetrics(per_batch=per_batch),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.TensorBoard(
            tmp_path / "events", write_graph=False, update_freq="batch" if per_batch else "epoch"
        ),
    ]
    settings = {"batch_size": 1, "epochs": 2, "shuffle": False, "verbose": 2}
    model.fit(x, x, validation_data=(x[:1], x[:1]), callbacks=callbacks, **settings)
    (tmp_path / "console.log").write_text(capsys.readouterr().out)

    for name in ("log.csv", "console.log"):
        log = read_log(str(tmp_path / name))
        assert (log.column, log.norms.tolist()) == ("clip/norm", [NORMS[-1]] * 2)
        assert (log.steps.tolist(), log.spacing) == ([6, 12], 6)
    log = read_log(str(tmp_path / "events"))
    if per_batch:
        assert (log.column, log.norms.tolist(), log.spacing) == ("batch_clip/norm", NORMS * 2, 1)
    else:  # The steps count epochs, and must not pass for a log of every step.
        assert (log.norms.tolist(), log.spacing) == ([NORMS[-1]] * 2, None)
