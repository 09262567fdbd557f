"""Keeps a pool in step with a model: finds the layers' frozen tensors, and hands them to the pool."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor, nn

from offload.model.listener import ModelListener
from offload.weights.candidates import (
    Candidate,
    all_tensors_in,
    find_candidates,
    own_weights,
    reason_not_to_stream,
    tensors_of,
)
from offload.weights.device_map import DeviceMap
from offload.weights.evicted import is_evicted, location_of, make_resident
from offload.weights.ownership import checkpoint_views, claim
from offload.weights.pool import WeightPool, weight_in_any_pool
from offload.weights.progress import progress_bar
from offload.weights.weight import Weight

# Less than this is written before a progress bar could be read.
_BYTES_WORTH_A_BAR = 1 << 30


class WeightCollector:
    """Decides which of a model's tensors are streamed, and knows why the others aren't."""

    def __init__(
        self, model: nn.Module, layers: Sequence[nn.Module], pool: WeightPool, listener: ModelListener
    ) -> None:
        self.model, self.layers, self.pool = model, layers, pool
        self._listener = listener
        self._written_by_forward: set[int] = set()
        self._edited_layers: set[int] = set()

    def candidates(self) -> list[Candidate]:
        return find_candidates(self.model, self.layers)

    def stream(self, candidates: Sequence[Candidate], device_map: DeviceMap | None = None) -> None:
        """Writes one candidate at a time, so that a model that is larger than memory is never in it."""
        sizes = [0] * len(self.layers)
        for candidate in candidates:
            sizes[candidate.layers[0]] += _bytes_of(candidate)
        self.pool.placement.fill_ram_tier(sizes)
        new = [tensor for each in candidates for tensor in tensors_of(each) if not weight_in_any_pool(tensor)]
        for tensor in checkpoint_views(new):
            claim(tensor.untyped_storage())
        is_slow = sum(tensor.numel() * tensor.element_size() for tensor in new) >= _BYTES_WORTH_A_BAR
        with progress_bar(sum(sizes), is_shown=is_slow) as advance:
            for candidate in candidates:
                if device_map:
                    device_map.load(candidate.tensor)
                if self.add(candidate):
                    self.pool.release_unneeded()
                advance(_bytes_of(candidate))
        if candidates and not self.pool.weights and not self._written_by_forward:
            self._listener.skipped("streamed", self.model, "no frozen weight is as large as min_bytes", True)

    def add(self, candidate: Candidate) -> list[Weight]:
        """Hands the candidate's tensors to the pool, and returns the weights that may have to be written."""
        added = []
        for tensor in tensors_of(candidate):
            if (weight := weight_in_any_pool(tensor)) and self.pool.take_over(weight, candidate.layers):
                continue
            # It has left the layers for a while, or is an alias of a weight. Holding its storage until it has
            # been added lets the copy on the drives serve again.
            stored = location_of(tensor).stored if is_evicted(tensor) else None
            make_resident(tensor)
            if reason := reason_not_to_stream(tensor):
                self._listener.skipped("streamed", candidate.module, f"its weights are {reason}", warn=True)
            elif stored or not self._reason_to_keep(tensor):
                added.append(self.pool.add(tensor, candidate.name, candidate.layers))
        return added

    def follow_replacements(self, index: int) -> None:
        """Streams the parameters that a layer has put in place of streamed ones, on the same memory.

        On a CPU, PEFT's DoRA does that to a quantized weight in every forward.
        """
        for name, parameter in self.layers[index].named_parameters():
            if id(parameter) in self.pool.weights or is_evicted(parameter) or reason_not_to_stream(parameter):
                continue
            if not parameter.requires_grad and self.pool.storage_under(parameter):
                self.pool.add(parameter, name, [index])

    def follow_scales(self, replaced: Sequence[Weight]) -> bool:
        """Streams the scales that came with these weights' new data, and returns whether there are any.

        On some CPUs, bitsandbytes repacks a weight and its scales for evaluation, and again for saving.
        """
        has_added = False
        for weight in (each for each in replaced if each.layers):
            for module in self.layers[weight.layers[0]].modules():
                if any(tensor is weight.tensor for _, tensor in own_weights(module)):
                    has_added |= self._replace_scales(weight, module)
        return has_added

    def _replace_scales(self, weight: Weight, module: nn.Module) -> bool:
        current = {id(each): each for each in tensors_of(Candidate(weight.tensor, weight.name, module))}
        # A weight's scales are known to the pool by the weight's name.
        parts = (each for each in self.pool.layers[weight.layers[0]] if each.name == weight.name)
        self.pool.forget([each for each in parts if id(each.tensor) not in current])
        new = [
            each
            for each in current.values()
            if not (is_evicted(each) or weight_in_any_pool(each))
            and not (reason_not_to_stream(each) or self._reason_to_keep(each))
        ]
        for tensor in new:
            self.pool.add(tensor, weight.name, weight.layers)
        return bool(new)

    def follow_edits(self, layers: set[int]) -> None:
        """Streams the new weights of the layers that outside code has left, as it goes on to these `layers`.

        Merging into quantized weights replaces every parameter, and the new ones wouldn't all fit.
        """
        finished, self._edited_layers = self._edited_layers - layers, layers
        if finished:
            self.pool.stop_reading_ahead()
        frozen = (
            each for index in finished for each in self.layers[index].parameters() if not each.requires_grad
        )
        if not all(weight_in_any_pool(each) or self._reason_to_keep(each) for each in frozen):
            for candidate in self.candidates():
                if finished.intersection(candidate.layers) and not candidate.tensor.requires_grad:
                    self.add(candidate)

    def keep_in_memory(self, weight: Weight, layer: nn.Module) -> None:
        """Stops streaming a weight that forward writes to, which would wear the drives at each step."""
        self._written_by_forward.update(id(each.tensor) for each in weight.stored.weights)
        self.pool.bring_back([weight.stored])
        self._listener.skipped("streamed in full", layer, "its forward writes to a weight")

    def bytes_not_streamed(self) -> Counter[str]:
        """Returns the size of the model's other tensors, by the reason that they stay in memory."""
        in_layers = {id(tensor) for layer in self.layers for tensor in all_tensors_in(layer)}
        candidates = {id(tensor): (each, tensor) for each in self.candidates() for tensor in tensors_of(each)}
        sizes = Counter[str]()
        for tensor in all_tensors_in(self.model):
            if weight_in_any_pool(tensor) or is_evicted(tensor):
                continue
            if id(tensor) not in in_layers:
                reason = "outside the layers"
            elif id(tensor) not in candidates:
                is_parameter = isinstance(tensor, nn.Parameter)
                reason = "tied to a weight outside the layers" if is_parameter else "the layers' state"
            elif candidates[id(tensor)][0].tensor.requires_grad:
                reason = "trainable"
            else:
                reason = reason_not_to_stream(tensor) or self._reason_to_keep(tensor) or "new since forward"
            sizes[reason] += tensor.numel() * tensor.element_size()
        return +sizes

    def _reason_to_keep(self, tensor: Tensor) -> str | None:
        if id(tensor) in self._written_by_forward:
            return "written by forward"
        return "smaller than min_bytes" if tensor.nbytes < max(1, self.pool.engine.config.min_bytes) else None


def _bytes_of(candidate: Candidate) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_of(candidate))
