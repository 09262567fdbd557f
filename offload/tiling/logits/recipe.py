"""Records how lazy logits are made, and runs that record a tile of tokens at a time."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from torch import Tensor

from offload._torch.tensors import version_of
from offload.tiling.logits.head import Head, changed_error, run_or_retry
from offload.tiling.split import TokenSplit
from offload.tiling.tiled_call import TiledCall, values_in_tiles
from offload.tiling.tokens import TokenCall


class _Step(NamedTuple):
    function: Head | Callable[..., Any]
    arguments: tuple[Hashable, ...]
    """The keys of the inputs and earlier steps whose values the function takes."""


class Recipe:
    """A small program whose values all have a row for each token. Its result is that of its last step.

    The first input is hidden states. Others are tensors that were combined with the logits, such as labels.
    Each input and step has a key of its own, so that `p.exp() * p` computes `p` once. A recipe never changes.
    """

    def __init__(self, inputs: Mapping[Hashable, Tensor], steps: Mapping[Hashable, _Step]) -> None:
        self.inputs = dict(inputs)
        self._steps = dict(steps)
        self._versions = list(map(version_of, inputs.values()))
        self.heads = [step.function for step in steps.values() if isinstance(step.function, Head)]

    @classmethod
    def of(cls, function: Head | Callable[..., Any], *arguments: "Recipe | Tensor") -> Self:
        """Returns the recipe that applies the function to the rows of tensors, and of other recipes."""
        inputs: dict[Hashable, Tensor] = {}
        steps: dict[Hashable, _Step] = {}
        for recipe in (each for each in arguments if isinstance(each, Recipe)):
            recipe._check_inputs()
            inputs, steps = inputs | recipe.inputs, steps | recipe._steps
        keys = [next(reversed(each._steps)) if isinstance(each, Recipe) else object() for each in arguments]
        inputs |= {key: each for key, each in zip(keys, arguments, strict=True) if isinstance(each, Tensor)}
        return cls(inputs, steps | {object(): _Step(function, tuple(keys))})

    def select(self, tokens: slice | Tensor) -> "Recipe":
        """Returns the same recipe for some of the tokens, or for another order of them."""
        return self._on_other_inputs(lambda rows: rows[tokens])

    def detached(self) -> "Recipe":
        """Returns a recipe for the same values that passes no gradient on, and holds no graph."""
        return Recipe.of(Tensor.detach, self._on_other_inputs(Tensor.detach))

    def _on_other_inputs(self, convert: Callable[[Tensor], Tensor]) -> "Recipe":
        self._check_inputs()
        # The keys are new, since `logits[1:] - logits[:-1]` has to run the same steps on both selections.
        renamed: defaultdict[Hashable, Hashable] = defaultdict(object)
        inputs = {renamed[key]: convert(rows) for key, rows in self.inputs.items()}
        steps = {
            renamed[key]: _Step(function, tuple(renamed[each] for each in arguments))
            for key, (function, arguments) in self._steps.items()
        }
        return Recipe(inputs, steps)

    def program(self) -> Callable[..., Any]:
        """Returns the steps as a function of the inputs. A graph can hold it without holding the inputs."""
        steps = {
            key: step._replace(function=step.function.function()) if isinstance(step.function, Head) else step
            for key, step in self._steps.items()
        }
        return functools.partial(_run_steps, list(self.inputs), steps)

    def tile_size(self) -> int:
        return min(head.plan.tokens for head in self.heads)

    def split(self) -> TokenSplit:
        return TokenSplit(next(iter(self.inputs.values())).shape[:1], self.tile_size())

    def values(self) -> list[Tensor]:
        """Computes the result, or all of them if the last step has several. They are no part of a graph."""
        self._check()
        return values_in_tiles(self.program(), list(self.inputs.values()), self.split())

    def differentiable(self, tile_size: int) -> Tensor:
        """Computes the result as a part of the graph. Its backward runs the tiles again."""
        self._check()
        call = TokenCall((tuple(self.inputs.values()), {}))
        # Only the heads were probed. On a GPU, a later step such as `cumsum` may add in any order.
        is_exact = call.tensors[0].is_cpu and all(head.plan.is_exact for head in self.heads)
        plan = self.heads[0].plan._replace(tokens=tile_size, is_exact=is_exact)
        tiled = TiledCall(plan, self.program(), call)
        return tiled.connect(call, run_or_retry(tiled, tiled.run, call))

    def _check(self) -> None:
        self._check_inputs()
        for head in self.heads:
            head.check_unchanged()

    def _check_inputs(self) -> None:
        if self._versions != list(map(version_of, self.inputs.values())):
            raise changed_error()


def _run_steps(input_keys: Sequence[Hashable], steps: Mapping[Hashable, Any], *inputs: Tensor) -> Any:
    values = dict(zip(input_keys, inputs, strict=True))
    last_user = {argument: key for key, step in steps.items() for argument in step.arguments}
    for key, (function, arguments) in steps.items():
        values[key] = function(*(values[each] for each in arguments))
        values = {each: value for each, value in values.items() if last_user.get(each) is not key}
    return values[key]
