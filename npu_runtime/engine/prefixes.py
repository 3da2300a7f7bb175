"""Names each full block by all that it depends on, and finds the longest prefix that the cache can serve."""

import hashlib
from array import array
from typing import NamedTuple

from npu_runtime.cache_spec import CacheLayout, first_needed_block
from npu_runtime.engine.pool import Pool
from npu_runtime.runner.batch import Sequence


class Match(NamedTuple):
    """Both count blocks from the start of a sequence."""

    usable: int  # a prefill can start here
    in_blocks: int  # keys and values reach this far, but a recurrent model may have no state there


class PrefixIndex:
    def __init__(self, layout: CacheLayout, blocks: Pool, states: Pool) -> None:
        self._layout = layout
        self._blocks = blocks
        self._states = states
        # A draft head's cache entry is made from the token after it, so that token is part of a block's name.
        self._lookahead = int(layout.has_draft_head)

    def state_key(self, sequence: Sequence, num_blocks: int) -> bytes:
        """Names the recurrent state after the sequence's first `num_blocks` blocks."""
        return self._digest(sequence, num_blocks - 1)

    def block_key(self, sequence: Sequence, table: int, column: int) -> bytes:
        digest = self._digest(sequence, column)
        return digest + bytes([table]) if table else digest

    def reusable_blocks(self, sequence: Sequence) -> int:
        return sequence.longest_prefix_hit // self._layout.block_size

    def match(self, sequence: Sequence) -> Match:
        layout = self._layout
        # By table: the column at which its current run of cached blocks began.
        run_starts = [0] * len(layout.windows)
        usable = 0
        in_blocks = 0
        for column in range(self.reusable_blocks(sequence)):
            end = column + 1
            is_covered = True
            for table, window in enumerate(layout.windows):
                if self._blocks.find(self.block_key(sequence, table, column)) is None:
                    if not window:
                        return Match(usable, in_blocks)
                    run_starts[table] = end
                first = first_needed_block(end * layout.block_size, window, layout.block_size)
                is_covered &= run_starts[table] <= first
            if is_covered:
                in_blocks = end
                if not layout.has_recurrent_state or self._has_state(sequence, end):
                    usable = end
        return Match(usable, in_blocks)

    def _has_state(self, sequence: Sequence, num_blocks: int) -> bool:
        return self._states.find(self.state_key(sequence, num_blocks)) is not None

    def _digest(self, sequence: Sequence, column: int) -> bytes:
        """A SHA-256 chain, since a collision would give one request the cache of another."""
        digests = sequence.block_digests
        size = self._layout.block_size
        while len(digests) <= column:
            begin = len(digests) * size
            tokens = array("i", sequence.token_ids[begin : begin + size + self._lookahead])
            parent = digests[-1] if digests else _root_digest(sequence)
            content = parent + tokens.tobytes()
            # All images have the same tokens. Through the chain, an image's first block names the later ones.
            for image in sequence.images:
                if begin <= image.begin < begin + size:
                    content += f"{image.begin}:{image.key}".encode()
            digests.append(hashlib.sha256(content).digest())
        return digests[column]


def _root_digest(sequence: Sequence) -> bytes:
    """Where a sequence's chain starts. Sequences share blocks only if they start from the same one."""
    # Another hash function than the chain's, so that no salt can give the digest of some block.
    root = hashlib.sha3_256((sequence.params.cache_salt or "").encode()).digest()
    # An adapter's root takes a third hash function, so that no salt can give that root either.
    return hashlib.blake2s(root + sequence.adapter_digest).digest() if sequence.adapter_digest else root
