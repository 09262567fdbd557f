"""Chooses how to see a layer's costly operators, so that their results can be stored and replayed.

A dispatch mode sees every operator, but takes longer for each than a GPU's launch does. So once a layer's
attention kernels are known, only those are watched.
"""

import contextlib
from collections.abc import Iterator

from offload._torch.interception import Handler, intercepted_by, is_intercepted, make_watchable, watched_by
from offload.recompute.attention_functions import FunctionHandler, attention_functions, handled_by
from offload.recompute.profile import LayerProfile
from offload.recompute.stored_results import StoredResults


class OperatorWatch:
    """For one call. Both of its runs are watched in the same way."""

    def __init__(self, profile: LayerProfile, needs_every_operator: bool) -> None:
        self._profile = profile
        self._sees_every_operator = (
            needs_every_operator or profile.attention_operators is None or is_intercepted()
        )
        # A kernel may be imported or compiled only by its first call.
        self._functions = attention_functions() if profile.is_new else profile.attention_functions

    @contextlib.contextmanager
    def sending_to(self, on_operator: Handler, on_function: FunctionHandler) -> Iterator[None]:
        uses_mode = self._sees_every_operator or is_intercepted()  # A mode may be on in backward alone.
        operators = intercepted_by(on_operator, plain_only=True) if uses_mode else watched_by(on_operator)
        with operators, handled_by(on_function, self._functions):
            yield

    def learn_from(self, results: StoredResults) -> None:
        """Of a first run that was watched."""
        profile = self._profile
        is_as_before = (
            results.attention_operators == profile.attention_operators
            and results.functions == set(profile.attention_functions)
        )
        if not is_as_before:  # If only some operators were watched, it may now use one of the others.
            profile.attention_operators = results.attention_operators if self._sees_every_operator else None
            profile.attention_functions = list(results.functions)
            for operator in profile.attention_operators or ():
                make_watchable(operator)
        self._functions = profile.attention_functions
