"""Which of a scheduler's blocks each of its policy's entries stands for."""

import weakref
from collections import deque
from collections.abc import Iterator

from offload.engine.block import Block
from offload.engine.policy import Entry


class BlockRegistry:
    """Refers to blocks weakly, since saved views own them. Not thread-safe, but a block may die anywhere."""

    def __init__(self) -> None:
        self.dead: deque[weakref.ref[Block]] = deque()
        self._note_death = self.dead.append
        self._entries: dict[weakref.ref[Block], Entry] = {}
        self._blocks: dict[Entry, weakref.ref[Block]] = {}

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add(self, block: Block, entry: Entry) -> None:
        # See "No finalizers" in docs/architecture.md.
        reference = weakref.ref(block, self._note_death)
        self._entries[reference] = entry
        self._blocks[entry] = reference

    def entry_of(self, block: Block) -> Entry:
        return self._entries[weakref.ref(block)]

    def block_of(self, entry: Entry) -> Block | None:
        return self._blocks[entry]()

    def remove_dead(self) -> Iterator[Entry]:
        while self.dead:
            if entry := self._entries.pop(self.dead.popleft(), None):
                del self._blocks[entry]
                yield entry

    def recount(self) -> list[tuple[Block, Entry]]:
        """Rebuilds both maps after an interrupt, and returns the live blocks."""
        self._entries = {reference: entry for reference, entry in self._entries.items() if reference()}
        self._blocks = {entry: reference for reference, entry in self._entries.items()}
        return [(block, entry) for reference, entry in self._entries.items() if (block := reference())]
