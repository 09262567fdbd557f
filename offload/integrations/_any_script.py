"""Finds the models that an unmodified script trains, and attaches to them. This is `offload run`."""

import contextlib
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from offload._torch.compiler import only_inlined
from offload._torch.dispatch import never_compiled
from offload._torch.modules import keywords_of_module_call
from offload.api.attachment import Attachment
from offload.errors import ConfigError
from offload.integrations._session import Session
from offload.model.compilation import is_traced_inside_wrapper
from offload.model.hugging_face import entry_points
from offload.model.layers import choose_layers
from offload.model.wrapping import Forward
from offload.options import ModelConfig
from offload.paths import Directories, is_first_rank

# Global module hooks slow every call down. By this step, all of a script's models will have been seen.
_STEPS_TO_WATCH = 4


class _TrainingOnly(Attachment):
    """It also skips an evaluation that forgot `no_grad`, unless the model is always in eval mode."""

    has_been_in_training_mode = False

    def _around_forward(self, module: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        self.has_been_in_training_mode |= module.training
        if self.has_been_in_training_mode and not module.training:
            return forward(*args, **kwargs)
        return super()._around_forward(module, forward, args, kwargs)


def _outside_graphs(hook: Callable[..., None]) -> Callable[..., None]:
    """Keeps a hook out of an attached model's graphs, which it would break at each module."""

    @only_inlined
    def call_unless_traced(*args: Any) -> None:
        if not is_traced_inside_wrapper():
            hook(*args)

    return call_unless_traced


class ModelFinder:
    """Watches all modules' calls, and attaches to the outermost ones that run with gradients enabled."""

    def __init__(self, path: Directories, options: Mapping[str, object], report: object) -> None:
        self._settings = path, options, report
        self._session: Session | None = None
        self._attached: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._first_call: tuple[nn.Module, contextlib.ExitStack] | None = None
        self._refusal: ConfigError | None = None
        self._has_patched = False
        self._steps = 0
        self._module_hooks = [
            register_module_forward_pre_hook(_outside_graphs(self._before_forward)),
            register_module_forward_hook(_outside_graphs(self._after_forward), always_call=True),
        ]
        self._optimizer_hook = register_optimizer_step_post_hook(self._after_optimizer_step)

    def finish(self) -> list[str]:
        """Prints the report if that is still to do. Returns what the user should know besides."""
        self._optimizer_hook.remove()
        while self._module_hooks:
            self._module_hooks.pop().remove()
        if self._session is None or (self._session.enabled and self._session.offloader.report is None):
            return ["no training step was seen in this process, so nothing was offloaded"]
        self._session.print_report(is_first_rank(), training_ended=True)
        options = "stream_weights" if self._session.for_model.stream_weights else "recompute and tile"
        return [f"{options} did nothing: {self._refusal}"] if self._refusal and not self._has_patched else []

    @never_compiled
    def _before_forward(self, module: nn.Module, args: Any) -> None:
        if module in self._attached or not torch.is_grad_enabled():
            return
        # A frozen model counts too: gradients may flow through it, or into adapters that are patched in.
        if next(module.parameters(), None) is None:
            return
        # The session starts this late because the script may first choose its GPU and learn its rank.
        self._session = self._session or Session(*self._settings)
        self._attached.update(module.modules())
        attachment = self._attach(module, self._session)
        attachment.has_been_in_training_mode = module.training
        attachment._disarm_alarm()
        if attachment._patch and attachment._patch.streamer:
            attachment._patch.streamer.follow_model()
        if self._first_call is not None:
            return
        # This call has already looked `forward` up, so the wrappers' work is done here.
        contexts = contextlib.ExitStack()
        self._first_call = module, contexts
        contexts.enter_context(self._session.offloader)
        if attachment._patch:
            kwargs = keywords_of_module_call()
            contexts.enter_context(attachment._patch.calling(module, args, kwargs))

    @never_compiled
    def _after_forward(self, module: nn.Module, *_: object) -> None:
        if self._first_call and self._first_call[0] is module:
            contexts, self._first_call = self._first_call[1], None
            contexts.close()

    @never_compiled
    def _after_optimizer_step(self, *_: object) -> None:
        self._steps += 1
        if self._session:
            self._session.print_report(is_first_rank())
            while self._steps >= _STEPS_TO_WATCH and self._module_hooks:
                self._module_hooks.pop().remove()

    def _attach(self, module: nn.Module, session: Session) -> _TrainingOnly:
        for_model = session.options_for(module)
        try:
            if for_model.changes_model and session.enabled:
                choose_layers(module, for_model.layers, for_model.needs_layers)
        except ConfigError as error:  # A head or a loss has no layers, and another module may well have.
            self._refusal = error
            return _TrainingOnly(module, session.offloader, ModelConfig(), entry_points(module))
        self._has_patched = True
        return _TrainingOnly(module, session.offloader, for_model, entry_points(module))
