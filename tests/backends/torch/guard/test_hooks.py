"""A guard leaves no trace on the model: copies, pickles and transforms work as they do without."""

import copy
import gc
import io
import math
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import clipcore_torch
from guarded import Run, adamw, make_model, rows

INPUTS = rows(0)[:, :-1]


def guarded(model=None):
    return Run(model=model or make_model(batch_norm=False)).train(3)


def saved(model):
    torch.save(model, file := io.BytesIO())
    return file.getvalue()


def test_a_pickle_is_the_one_that_an_unguarded_model_gives():
    run = guarded()
    run.model.register_forward_hook(print).remove()
    while_guarded = saved(run.model)
    run.guard.remove()
    assert while_guarded == saved(run.model)
    with torch.serialization.safe_globals([nn.Sequential, nn.Linear, nn.Identity, nn.Tanh]):
        assert_close(torch.load(io.BytesIO(while_guarded))(INPUTS), run.model(INPUTS))


def with_weight_norm():
    """Make a model whose class has a `__deepcopy__` of its own."""
    return nn.utils.parametrizations.weight_norm(nn.Linear(4, 1))


@pytest.mark.parametrize(
    ("make_copy", "model"),
    [
        (copy.deepcopy, None),
        (copy.deepcopy, with_weight_norm),
        (copy.copy, None),
        (lambda model: pickle.loads(pickle.dumps(model)), None),
        (lambda model: copy.deepcopy(nn.ModuleList([model, model]))[1], None),
    ],
    ids=["deep", "parametrized", "shallow", "pickled", "inside another"],
)
def test_a_copy_has_the_users_hooks_and_none_of_the_guards(make_copy, model):
    run = guarded(model and model())
    second = clipcore_torch.Guard(adamw(run.model), run.model)
    run.model.register_forward_pre_hook(keep_inputs)
    twin = make_copy(run.model)
    assert [*twin._forward_pre_hooks.values(), *twin._forward_hooks.values()] == [keep_inputs]
    assert not [name for name in vars(twin) if name.startswith("__")]
    second.remove()
    run.train(1, lambda batch: batch * 1)
    assert "clipcore" not in repr(vars(copy.deepcopy(run.model)))


def keep_inputs(module, inputs):
    return inputs


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "convert",
    [
        torch.jit.script,
        lambda model: torch.jit.script(nn.Sequential(model)),
        lambda model: torch.jit.trace(model, INPUTS),
        lambda model: torch.export.export(model, (INPUTS,)).module(),
        torch.fx.symbolic_trace,
    ],
    ids=["script", "script inside another", "trace", "export", "fx"],
)
def test_a_guarded_model_converts(convert):
    run = guarded()
    assert_close(convert(run.model)(INPUTS), run.model(INPUTS))
    with pytest.warns(UserWarning, match="a gradient holds"):
        run.train(1).train(1, lambda batch: batch * math.nan)
    assert run.guard.events()[-1]["origin"]["where"] == "input"


class WithLoss(nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


def test_torch_func_transforms_work_and_count_as_no_micro_batch():
    model = WithLoss(4, 1)

    def per_sample_gradients():
        def loss_of(params, x):
            return torch.func.functional_call(model, params, (x,))["loss"]

        params = dict(model.named_parameters())
        gradients = torch.func.vmap(torch.func.grad(loss_of), (None, 0))(params, INPUTS)
        return gradients, torch.func.vmap(torch.func.jacrev(model))(INPUTS)

    expected = per_sample_gradients()
    optimizer = adamw(model)
    guard = clipcore_torch.Guard(optimizer, model)
    assert_close(per_sample_gradients(), expected)
    (loss := model(INPUTS[:2])["loss"]).backward()
    optimizer.step()
    assert guard.state_dict()["recovery"]["first_loss"] == pytest.approx(loss.item())


def test_dropped_guards_are_freed_and_their_hooks_do_not_pile_up():
    model = make_model()
    optimizers = [weakref.ref(guarded(model).optimizers[0]) for _ in range(5)]
    gc.collect()
    assert [each() for each in optimizers] == [None] * 5
    model(INPUTS)
    assert vars(model).keys() == vars(make_model()).keys()
    assert model._forward_hooks == model._forward_pre_hooks == {}
