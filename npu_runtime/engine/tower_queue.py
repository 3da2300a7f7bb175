"""Decides which image a replica's vision tower works on, and which of its outputs the replica keeps.

An image is encoded only once a running prefill is about to reach it. So a prefix hit past an image needs no
tower, and a preempted sequence needs it again only if both its blocks and the output are gone.
"""

from collections import OrderedDict
from collections.abc import Collection

from npu_runtime.runner.batch import PlacedImage, Sequence, TowerOrder


class TowerQueue:
    def __init__(self, kept_tokens: int, max_chunk: int) -> None:
        """`kept_tokens` is enough for the largest image."""
        self.encoded_images = 0
        self._room = kept_tokens
        self._max_chunk = max_chunk
        # The tokens of each finished output, by its key. The least recently used is first.
        self._outputs: OrderedDict[str, int] = OrderedDict()
        self._running: PlacedImage | None = None
        # Whether the next image waits for prefills to use up the outputs that they hold.
        self._is_full = False

    def first_missing(self, sequence: Sequence, position: int) -> PlacedImage | None:
        """Its first image from this position on that has no output. Those before it count as used."""
        for image in sequence.images:
            if image.end > position:
                if image.key not in self._outputs:
                    return image
                self._outputs.move_to_end(image.key)
        return None

    def awaited_by(self, sequence: Sequence) -> PlacedImage | None:
        """The image without an output that the next chunk of this prefill could reach."""
        image = self.first_missing(sequence, sequence.num_computed)
        return image if image and image.begin < sequence.num_computed + self._max_chunk else None

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        """A prefill waits for all images of its next chunk, since one step costs less than several."""
        image = self.awaited_by(sequence)
        if image is None or image.begin >= end:
            return end
        return max(image.begin, sequence.num_computed) if self._is_full else sequence.num_computed

    def next_order(self, prefills: Collection[Sequence]) -> tuple[TowerOrder, PlacedImage] | None:
        """The image that has been begun goes on. Others follow by priority, and then by arrival."""
        awaited = list(filter(None, map(self.awaited_by, sorted(prefills, key=Sequence.precedence))))
        self._is_full = False
        if not awaited:
            return None
        running = self._running
        if running and any(image.key == running.key for image in awaited):
            return TowerOrder(running.key, running.tiles, is_new=False, dropped=[]), running
        image = awaited[0]
        dropped = self._make_room(image.tokens, prefills)
        if dropped is None:
            self._is_full = True
            return None
        self._running = image
        return TowerOrder(image.key, image.tiles, is_new=True, dropped=dropped), image

    def finish(self) -> None:
        assert self._running
        self._outputs[self._running.key] = self._running.tokens
        self._running = None
        self.encoded_images += 1

    def abandon(self) -> None:
        """For a run that has failed."""
        self._running = None

    def _make_room(self, tokens: int, prefills: Collection[Sequence]) -> list[str] | None:
        """Drops outputs, and returns their keys. Returns None and drops none if too many are held."""
        held = {image.key for sequence in prefills for image in self._held_by(sequence)}
        excess = sum(self._outputs.values()) + tokens - self._room
        dropped = []
        for key, size in self._outputs.items():
            if excess > 0 and key not in held:
                dropped.append(key)
                excess -= size
        if excess > 0:
            return None
        for key in dropped:
            del self._outputs[key]
        return dropped

    def _held_by(self, sequence: Sequence) -> list[PlacedImage]:
        """Only the outputs that it can use without the tower, so that holding them never blocks it."""
        missing = self.first_missing(sequence, sequence.num_computed)
        reach = missing.begin if missing else len(sequence.token_ids)
        return [image for image in sequence.images if sequence.num_computed < image.end <= reach]
