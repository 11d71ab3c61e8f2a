"""With `stacked`, every rule gives the numbers that it gives on the model with its layers apart."""

import copy
import pickle

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import torch
from torch import nn

import clipcore
import clipcore_jax
import clipcore_torch
from clipcore._cli._monitors import read_monitors
from clipcore_torch import lightning, transformers
from distributed.common import build
from stacked import BOUNDS, RULES, SCALES, apart, assert_same, draw
from sweeps import sampled

pytestmark = pytest.mark.filterwarnings("ignore:a gradient holds")


def in_numpy(rule, weights, steps, **options):
    clipper = pickle.loads(pickle.dumps(clipcore.Clipper(rule, **options)))
    return [clipper(grads, weights) for grads in steps], clipper.state_dict()


def in_torch(rule, weights, steps, **options):
    """Return each step's weights for a bound, or else its gradients, and the final state."""
    clipper = copy.deepcopy(clipcore_torch.Clipper(rule, **options))
    params = {name: nn.Parameter(torch.tensor(array)) for name, array in weights.items()}
    optimizer = torch.optim.SGD(params.items(), 0.1)
    if is_bound := "clip_update" in repr(rule):
        clipper.attach(optimizer)
    results = []
    for grads in steps:
        for name, param in params.items():
            param.grad = torch.tensor(grads[name])
        optimizer.step() if is_bound else clipper(params)
        results.append(
            {n: (p.data if is_bound else p.grad).numpy().copy() for n, p in params.items()}
        )
    return results, clipper.state_dict()


def in_jax(rule, weights, steps, **options):
    if is_bound := "clip_update" in repr(rule):
        tx = clipcore_jax.wrap(optax.sgd(0.1), rule, **options)
    else:
        tx = clipcore_jax.transform(rule, **options)
    state = tx.init(weights)
    update = jax.jit(tx.update)
    results = []
    for grads in steps:
        updates, state = update(grads, state, weights)
        weights = optax.apply_updates(weights, updates) if is_bound else weights
        results.append(updates)
    return results, clipcore_jax.state_dict(tx, state, weights)


CASES = [
    *((in_numpy, text) for text in RULES),
    *((in_torch, text) for text in RULES + BOUNDS),
    *((in_jax, text) for text in sampled(RULES + BOUNDS, [*RULES[3:9:5], RULES[-1], BOUNDS[0]])),
]


@pytest.mark.parametrize(
    ("run", "text"), CASES, ids=lambda value: getattr(value, "__name__", value)
)
def test_stacked_layers_get_the_numbers_of_separate_layers(run, text):
    weights = draw(0)
    steps = [draw(seed, hot) for seed, hot in enumerate(SCALES, 1)]
    results, state = run(build(text), weights, steps, stacked="layers")
    expected, state_apart = run(build(text), apart(weights), [*map(apart, steps)])
    for pair in zip(results, expected, strict=True):
        assert_same(*pair)
    assert state["metrics"] == pytest.approx(state_apart["metrics"], rel=1e-4)
    assert state["names"] == state_apart["names"]


def operations(jaxpr):
    params = jax.tree.leaves([[*eqn.params.values()] for eqn in jaxpr.eqns])
    inner = [param for param in params if hasattr(param, "eqns")]
    return len(jaxpr.eqns) + sum(map(operations, inner))


@pytest.mark.parametrize("text", sampled(RULES + BOUNDS, [RULES[5], RULES[8], BOUNDS[0]]))
def test_a_jax_step_has_as_many_operations_for_any_number_of_layers(text):
    def count(layers):
        params = {n: np.resize(a, (layers, *a.shape[1:])) for n, a in draw(0).items()}
        tx = clipcore_jax.wrap(optax.sgd(0.1), build(text), stacked="layers")
        return operations(jax.make_jaxpr(tx.update)(params, tx.init(params), params).jaxpr)

    assert count(6) == count(48)


def test_a_guard_in_jax_bounds_only_the_layer_with_a_large_update_and_names_it(tmp_path):
    guard = clipcore_jax.Guard(optax.sgd(0.001), "step_guard", stacked="layers", limit_rate=False)
    params = {"layers": {"kernel": np.ones((24, 3), "f")}, "out": np.ones(3, "f")}
    params, state = guard.check((params, guard.optimizer.init(params)))
    update = jax.jit(guard.optimizer.update)
    for step in range(1, 6):
        grads = jax.tree.map(np.ones_like, params)
        grads["layers"]["kernel"][7] = 100 if step < 5 else 1e4
        updates, state = update(grads, state, params)
        params, state = guard.check((optax.apply_updates(params, updates), state), 1.0)
        if step == 1:
            expected = [0.98 if layer == 7 else 0.999 for layer in range(24)]
            assert params["layers"]["kernel"][:, 0].tolist() == pytest.approx(expected)
    assert guard.events()[0]["tensors"][0]["name"] == "layers.kernel[7]"
    assert "layers[7]" in guard.report()

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", {"params": params, "opt_state": state})
    (monitor,) = read_monitors(str(tmp_path / "saved")).monitors
    assert monitor.recording.events()[0]["tensors"][0]["name"] == "layers.kernel[7]"


class Replacing(torch.optim.SGD):
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            param.data = param.data - self.defaults["lr"] * param.grad


@pytest.mark.parametrize("kind", [torch.optim.SGD, Replacing])
def test_a_guard_in_pytorch_bounds_only_the_expert_with_a_large_update(kind):
    model = nn.ParameterDict({"experts": torch.ones(8, 3)})
    optimizer = kind(model.parameters(), 0.001)
    guard = clipcore_torch.Guard(optimizer, model, "step_guard", stacked="experts")
    guard.observe_loss(1.0)
    model.experts.grad = torch.ones(8, 3).index_fill(0, torch.tensor(5), 100)
    optimizer.step()
    assert model.experts[:, 0].tolist() == pytest.approx([0.999] * 5 + [0.98, 0.999, 0.999])


@pytest.mark.parametrize("module", [lightning, transformers])
def test_a_callback_takes_stacked_and_keeps_it_in_a_pickle(module):
    callback = pickle.loads(pickle.dumps(module.GuardCallback("no_op", stacked=["w"])))
    weight = nn.Parameter(torch.ones(2, 3))
    weight.grad = torch.ones(2, 3)
    callback._clipper({"w": weight})
    assert callback.state_dict()["clipper"]["names"] == ["w[0]", "w[1]"]


def test_invalid_uses_of_stacked_are_refused():
    rule = clipcore.normalize()
    with pytest.raises(ValueError, match="stacked pattern 'layer' matches no tensor"):
        clipcore_jax.transform(rule, stacked="layer").init({"layers": np.ones(2)})
    with pytest.raises(ValueError, match="'scale', which has no axis"):
        clipcore.Clipper(rule, stacked="*")({"scale": 1.0})
    with pytest.raises(ValueError, match="under an axis_name"):
        clipcore_jax.transform(rule, "x", stacked="layers")
    with pytest.raises(ValueError, match="stacked must be"):
        clipcore_torch.Clipper(rule, stacked=True)
    weight = nn.Parameter(torch.ones(2, 3))
    weight.grad = torch.ones(2, 3).to_sparse()
    with pytest.raises(ValueError, match="the tensors have no names"):
        clipcore_torch.Clipper(rule, stacked="w")(weight)
    with pytest.raises(ValueError, match="is sparse, and so cannot be stacked"):
        clipcore_torch.Clipper(rule, stacked="w")({"w": weight})
    for adapter in (clipcore.Clipper, clipcore_torch.Clipper, clipcore_jax.transform):
        with pytest.raises(ValueError, match="not a part of a rule"):
            clipcore.chain(adapter(rule, stacked="w"))
