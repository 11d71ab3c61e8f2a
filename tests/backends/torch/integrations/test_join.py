"""The patch on DDP's class lasts only as long as a clipper needs it.

tests/distributed/torch_ranks.py runs real joins.
"""

import gc
from types import SimpleNamespace

import pytest
from torch.nn.parallel import DistributedDataParallel as DDP

import clipcore_torch
from clipcore_torch._integrations import _join
from guarded import Run


@pytest.fixture
def original(monkeypatch):
    """Start as a process without clippers, and return DDP's own method."""

    def sync_final_model(model, is_last_joiner):
        model._authoritative_rank = 0

    monkeypatch.setattr(DDP, "_sync_final_model", sync_final_model)
    monkeypatch.setattr(_join, "_USERS", set())
    monkeypatch.setattr(_join, "_UNDOS", [])
    return sync_final_model


def test_ddp_is_restored_when_the_last_clipper_is_gone(original):
    first, second = clipcore_torch.no_op(), clipcore_torch.no_op()
    del first
    gc.collect(1)
    assert DDP._sync_final_model.__wrapped__ is original
    del second
    gc.collect(1)
    assert DDP._sync_final_model is original


def test_removing_a_guard_restores_ddp(original):
    run = Run().train(1)
    assert DDP._sync_final_model is not original
    run.guard.remove()
    assert DDP._sync_final_model is original


def test_another_wrapper_around_the_patch_stays_and_reaches_only_ddps_own_method(original):
    guard = Run().guard
    patched = DDP._sync_final_model
    DDP._sync_final_model = outer = lambda *arguments: patched(*arguments)
    guard.remove()
    assert DDP._sync_final_model is outer
    model = SimpleNamespace()  # Sharing histories would fail, since this has no process group.
    outer(model, True)
    assert model._authoritative_rank == 0
