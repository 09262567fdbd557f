"""Says what runs in tiles at each moment. With `tile="auto"`, a subclass in `auto/` decides that."""

from torch import Tensor, nn

from offload.model.layer_call import current
from offload.options import TileScope, Tiling


class TilingRule:
    """The rule that explicit options give, which is the same for every call."""

    def __init__(self, tiling: Tiling) -> None:
        self.in_training = tiling

    def now(self) -> Tiling:
        """Returns the tiling of the layer's call that is running, or else that of the model's other parts."""
        call = current.layer_call
        return call.tiling if call and call.tiling else self.outside_layers()

    def outside_layers(self) -> Tiling:
        return self.in_training

    def tiles_head(self, head: nn.Module, hidden: Tensor) -> bool:
        """Returns whether this call of an output layer is to give lazy logits."""
        return self.now().scope >= TileScope.HEAD
