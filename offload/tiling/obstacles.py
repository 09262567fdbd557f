"""The reasons for which a module runs whole. Each completes the sentence "It is not tiled, because"."""

ATTENDS = "it attends to other tokens"
DRAWS_NUMBERS = "it draws random numbers other than a dropout mask for each token"
HOOKS_TENSOR = "it puts a hook on a tensor, which must see the whole gradient"
INDEXES_TOKENS = "it has indices or lengths that may refer to all of its tokens"
INJECTS_GRADIENT = "it adds a gradient of its own in backward, such as that of an auxiliary loss"
KEEPS_SOMETHING = "it keeps something from each call, such as a count or an auxiliary loss"
MIXES = "a token's result depends on other tokens or on its position"
NEEDS_ONE_SHAPE = "it needs inputs of one particular shape"
NO_ROWS = "it doesn't return one tensor with a row for each token"
TOO_SHORT = "it has too few tokens"
USES_OUTER_GRAPH = "it uses a tensor that was computed outside it, and that is none of its arguments"


class CannotTile(Exception):
    """A call can't run in tiles, for the reason in the message. It never reaches the user's code."""
