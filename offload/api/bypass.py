"""Warns about an attached model that is trained although its `forward` is never called.

`attach` wraps `forward`, so a loop that calls only `model.forward_features(x)` would offload nothing.
"""

from torch import Tensor, nn

from offload.model.listener import ModelListener
from offload.weights.evicted import is_evicted


class BypassAlarm:
    """Warns if a weight gets a gradient before `disarm` is called, which the first wrapped forward does."""

    def __init__(self, module: nn.Module, listener: ModelListener) -> None:
        self._listener = listener
        self._name = type(module).__name__
        self._armed = True
        self._hooks = [
            weight.register_post_accumulate_grad_hook(self._warn)
            for weight in module.parameters()
            if weight.requires_grad
            and weight.is_leaf
            and not nn.parameter.is_lazy(weight)
            and not is_evicted(weight)
        ]

    def disarm(self) -> None:
        self._armed = False
        hooks, self._hooks = self._hooks, []  # Two threads may make their first calls at once.
        for hook in hooks:
            hook.remove()

    def _warn(self, _: Tensor) -> None:
        if self._armed:
            self._armed = False  # Autograd is iterating over the hooks, so they can't be removed now.
            self._listener.warn(
                "bypassed",
                f"Nothing is offloaded: {self._name} is being trained, but its forward has never run. For "
                "another method, such as forward_features, put the call inside `with offload.to_ssd(path):`.",
            )
