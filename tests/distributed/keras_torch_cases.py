"""Keras on two PyTorch processes, which `fit` joins with DDP."""

import datetime
import math

import keras
import numpy as np
import pytest
import torch
import torch.distributed as dist
from keras import distribution

import clipcore
from clipcore_keras import ClippedOptimizer
from keras_ import by_hand, guarded
from keras_.by_hand import RULES, X, assert_same, poisoned
from keras_.models import compiled, sgd


@pytest.fixture(scope="module", autouse=True)
def process_group():
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("name", RULES)
def test_data_parallel_survives_a_nan_on_one_rank(name):
    x, y = (torch.tensor(a).reshape(-1, 2, 2, 2)[:, dist.get_rank()] for a in (X, poisoned(2)))
    with distribution.DataParallel(auto_shard_dataset=False).scope():
        model = compiled(ClippedOptimizer(sgd(), [RULES[name]]))
        with pytest.warns(UserWarning, match="the step was skipped"):
            model.fit((batch for batch in zip(x, y, strict=True)), shuffle=False, verbose=0)
    assert_same(model.get_weights(), by_hand.train(by_hand.reference(name), poisoned(2))[0])
    states = [None, None]
    dist.all_gather_object(states, model.optimizer.gradient_transformers[0].state_dict())
    assert states[0] == states[1]


def test_sharded_variables_are_refused_on_every_rank():
    mesh = distribution.DeviceMesh((1, 2), ["batch", "model"], distribution.list_devices())
    layouts = distribution.LayoutMap(mesh)
    layouts["kernel"] = (None, "model")
    with distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
        kernel = keras.Variable(np.zeros((2, 2), "f"), name="kernel")
        with pytest.raises(ValueError, match="'kernel' is sharded"):
            ClippedOptimizer(sgd(), [clipcore.autoclip()]).build([kernel])


@pytest.mark.filterwarnings("ignore:the optimizer made NaN", "ignore:a gradient holds")
def test_guards_roll_back_together_after_damage_on_one_rank():
    x, y = (torch.tensor(a).reshape(60, 2, 16, -1)[:, dist.get_rank()] for a in guarded.rows(60))
    with distribution.DataParallel(auto_shard_dataset=False).scope():
        model, guard = guarded.guarded()
        harms = [guarded.Harm(2, "kernel_momentum", math.nan), guarded.Harm(45, "head/kernel", 1e6)]
        harms = harms if dist.get_rank() == 1 else []
        batches = (batch for batch in zip(x, y, strict=True))
        model.fit(batches, shuffle=False, verbose=0, callbacks=[guard, *harms])
    by_rank = [None, None]
    dist.all_gather_object(by_rank, (guarded.rollbacks_of(guard), model.get_weights()[-2].tolist()))
    assert by_rank[0] == by_rank[1]
    assert [event["to_step"] for event in by_rank[0][0]] == [0, 20]
