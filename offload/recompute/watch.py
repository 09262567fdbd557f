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
    """The watch for one call. Its first run and its second are watched in the same way."""

    def __init__(self, profile: LayerProfile, needs_every_operator: bool) -> None:
        self.has_used_mode = False
        self._profile = profile
        wants_mode = needs_every_operator or profile.attention_operators is None
        self._sees_every_operator = (
            wants_mode and profile.side_effects.allows_dispatch_mode
        ) or is_intercepted()
        self._functions = (
            attention_functions() if profile.looks_for_attention else profile.attention_functions
        )

    @contextlib.contextmanager
    def sending_to(self, on_operator: Handler, on_function: FunctionHandler) -> Iterator[None]:
        """Inside the block, the watched operators and attention functions go to these handlers."""
        uses_mode = self._sees_every_operator or is_intercepted()  # A mode may be on in backward alone.
        self.has_used_mode |= uses_mode and not is_intercepted()
        operators = intercepted_by(on_operator, plain_only=True) if uses_mode else watched_by(on_operator)
        with operators, handled_by(on_function, self._functions):
            yield

    def learn_from(self, results: StoredResults) -> None:
        """Notes how a watched first run computed its attention, for the calls after it."""
        profile = self._profile
        # A kernel may be imported or compiled only by its first call, and transformers calls another for a
        # batch with no padding. So the search goes on for as long as the number of calls keeps changing.
        has_changed = results.function_calls != profile.attention_calls
        profile.looks_for_attention = has_changed or profile.calls == 0
        profile.attention_calls = results.function_calls
        profile.attention_functions += results.functions.difference(profile.attention_functions)
        self._functions = list(results.functions)
        if has_changed or results.attention_operators != profile.attention_operators:
            # If only some operators were watched, it may now use one of the others.
            profile.attention_operators = results.attention_operators if self._sees_every_operator else None
            for operator in profile.attention_operators or ():
                make_watchable(operator)
