"""Owns the KV cache's blocks: who holds each, and which finished ones are worth keeping."""

import hashlib
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Iterable


def block_digest(parent: bytes, token_ids: list[int]) -> bytes:
    """Names a full block by all the tokens up to its end. Collision-proof, since requests share blocks."""
    return hashlib.sha256(parent + array("i", token_ids).tobytes()).digest()


class BlockPool:
    def __init__(self, blocks: range) -> None:
        self.num_blocks = len(blocks)
        self._holders: defaultdict[int, int] = defaultdict(int)
        # A stack, so that memory which was touched already is used again first.
        self._blank = list(reversed(blocks))
        # Cached blocks that nobody holds, least recently used first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def cached_prefix(self, digests: Iterable[bytes]) -> list[int]:
        blocks = []
        for digest in digests:
            if digest not in self._block_of:
                break
            blocks.append(self._block_of[digest])
        return blocks

    def acquire(self, cached: list[int], num_new: int) -> list[int] | None:
        """Holds the `cached` blocks and `num_new` empty ones, or nothing if there are too few."""
        if num_new + sum(block in self._evictable for block in cached) > self.num_free:
            return None
        for block in cached:
            self._evictable.pop(block, None)
            self._holders[block] += 1
        return cached + [self.take() for _ in range(num_new)]

    def take(self) -> int:
        """Holds one empty block. There must be a free one."""
        block = self._blank.pop() if self._blank else self._evict()
        self._holders[block] = 1
        return block

    def release(self, blocks: list[int]) -> None:
        # Last block first: a prefix is useful without its tail, so the tail is evicted sooner.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] > 0:
                continue
            if block in self._digest_of:
                self._evictable[block] = None
            else:
                self._blank.append(block)

    def publish(self, block: int, digest: bytes) -> None:
        """Offers a full, computed block to later requests, unless they have its twin already."""
        if digest not in self._block_of:
            self._block_of[digest] = block
            self._digest_of[block] = digest

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._block_of[self._digest_of.pop(block)]
        return block
