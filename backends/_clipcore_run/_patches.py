"""Everything that `clipcore run` replaces in other libraries. Only that command loads this module.

Each library is patched right after the script has imported it, so that any `from ... import` gets
the patched function. A patch only passes its call on to `ScriptGuards`.
"""

import atexit
import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from _clipcore_run import RunOptions, read_options, say

if TYPE_CHECKING:
    from _clipcore_run._guards import ScriptGuards


def install() -> None:
    """Arrange for each library to be patched when it is imported."""
    if (options := read_options()) is None:
        return
    patches = {
        "torch": _patch_torch,
        "transformers.trainer": _patch_hugging_face,
        "lightning.pytorch.trainer.trainer": _patch_lightning,
        "pytorch_lightning.trainer.trainer": _patch_lightning,
    }
    sys.meta_path.insert(0, _PatchingFinder(patches))
    atexit.register(_say_if_nothing_was_guarded, options)


class _PatchingFinder:
    """An import hook that calls a function on each of the given modules, once that has loaded."""

    def __init__(self, patches: dict[str, Callable[[ModuleType], None]]) -> None:
        self._patches = patches

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # The name is left out while the other finders look for it, or the search would end here.
        if (patch := self._patches.pop(name, None)) is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._patches[name] = patch

        def load_and_patch(load: Callable[[ModuleType], None], module: ModuleType) -> None:
            load(module)
            if module.__name__ == name and name in self._patches:
                del self._patches[name]
                patch(module)

        if spec is not None:
            _wrap(spec.loader, "exec_module", load_and_patch)
        return spec


def _wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    """Replace a function or a method. `around` gets the original, and then its arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def _guards() -> "ScriptGuards":
    """Import clipcore only when it is needed, which it never is in a data loader's worker."""
    from _clipcore_run._guards import GUARDS

    return GUARDS


def _patch_torch(torch: Any) -> None:
    def init(original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        _guards().track(optimizer)

    def wrap_step(add_hooks: Callable[..., Any], step: Callable[..., Any]) -> Any:
        step_with_hooks = add_hooks(step)

        @functools.wraps(step_with_hooks)
        def guard_and_step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            _guards().before_step(optimizer)
            return step_with_hooks(optimizer, *args, **kwargs)

        return guard_and_step

    def backward(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        _guards().run_backward(original, *args, **kwargs)

    def clip(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if torch.compiler.is_compiling():  # Following the call would break the script's graph.
            original(*args, **kwargs)
        else:
            _guards().run_clip(original, *args, **kwargs)

    def step_scaler(
        original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        _guards().record_loss_scale(scaler, optimizer)
        return original(scaler, optimizer, *args, **kwargs)

    optimizer_class = torch.optim.Optimizer
    _wrap(optimizer_class, "__init__", init)
    # PyTorch passes each optimizer class's `step` through this function, to add the step hooks.
    _wrap(optimizer_class, "profile_hook_step", wrap_step)
    optimizer_class.profile_hook_step = staticmethod(optimizer_class.profile_hook_step)
    _wrap(torch.autograd, "backward", backward)  # `Tensor.backward` calls it.
    _wrap(torch.amp.GradScaler, "step", step_scaler)
    # `clip_grad_norm_` scales the gradients with this function, which is also public.
    _wrap(torch.nn.utils.clip_grad, "_clip_grads_with_norm_", clip)
    torch.nn.utils.clip_grads_with_norm_ = torch.nn.utils.clip_grad._clip_grads_with_norm_


def _patch_hugging_face(module: Any) -> None:
    def train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        from _clipcore_run._hugging_face import add_callback

        with _guards().under_trainer():
            add_callback(trainer)
            return original(trainer, *args, **kwargs)

    _wrap(module.Trainer, "train", train)


def _patch_lightning(module: Any) -> None:
    def fit(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        from _clipcore_run._lightning import add_callback

        with _guards().under_trainer():
            add_callback(trainer)
            return original(trainer, *args, **kwargs)

    _wrap(module.Trainer, "fit", fit)


def _say_if_nothing_was_guarded(options: RunOptions) -> None:
    if options.main_process not in (os.getpid(), os.getppid() if os.name == "nt" else None):
        return
    if options.marker_file and Path(options.marker_file).exists():
        Path(options.marker_file).unlink()
        say("found nothing to guard: the script took no step with a torch.optim.Optimizer.")
