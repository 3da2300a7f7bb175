"""A stand-in for the model and its memory, on which the scheduler and the cache manager run by themselves.

Each cell of the memory holds all that its value would depend on, so any stale or foreign read shows.
"""

from npu_runtime import SamplingParams
from npu_runtime.cache_spec import CacheLayout, Sharing, first_needed_block
from npu_runtime.engine.cache_manager import CacheManager
from npu_runtime.engine.scheduler import Scheduler
from npu_runtime.runner.batch import Chunk, ClearState, CopyState, Sequence


def sequence_of(tokens, max_length=100_000, salt=None):
    return Sequence(list(tokens), len(tokens), SamplingParams(cache_salt=salt), 0, frozenset(), max_length)


def scheduler_of(blocks, block_size=4, seats=4, max_tokens=8, caching=True, **layout):
    cache = CacheManager(CacheLayout(block_size, 1, blocks, **layout), max_tokens, caching)
    return Scheduler(cache, seats, max_tokens)


def next_token(tokens):
    return sum(tokens) % 2


class Memory:
    def __init__(self, layout):
        self.layout = layout
        self.kv, self.head, self.states = {}, {}, {}

    def carry_out(self, commands):
        while commands:
            command = commands.popleft()
            if isinstance(command, ClearState):
                self._write_state(command.slot, "cleared")
            elif isinstance(command, CopyState):
                self._write_state(command.target, self.states[command.source])
            else:
                self._wipe_blocks(command.page)
                self._wipe_states(command.page)

    def compute(self, sequence, begin, tokens, following, keeps_each_state):
        """`tokens` are all of the sequence's, to the step's end. `following` has each new one's next."""
        layout, size, salt = self.layout, self.layout.block_size, sequence.params.cache_salt
        for table, window in enumerate(layout.windows):
            blocks = sequence.block_tables[table]
            first = first_needed_block(begin, window, size) * size
            for at in range(first, len(tokens)):
                cell, value = (blocks[at // size], at % size), (salt, table, tokens[: at + 1])
                assert layout.padding_blocks <= cell[0] < layout.padding_blocks + layout.num_blocks
                if at >= begin:
                    self._wipe_states((cell[0] - layout.padding_blocks) // layout.blocks_per_page)
                    self.kv[cell] = value
                assert self.kv[cell] == value
                if layout.has_draft_head and not table:
                    if at >= begin:
                        self.head[cell] = following[at - begin]
                    else:
                        assert self.head[cell] == tokens[at + 1]
        if layout.has_recurrent_state:
            slots = sequence.state_slots
            assert self.states[slots[0]] == ((salt, tokens[:begin]) if begin else "cleared")
            ends = range(begin + 1, len(tokens) + 1) if keeps_each_state else [len(tokens)]
            for slot, end in zip(slots, ends, strict=False):
                self._write_state(slot, (salt, tokens[:end]))

    def _write_state(self, slot, value):
        pages = range(self.layout.state_pages)
        (page,) = (page for page in pages if slot in self.layout.slots_of(page))
        self._wipe_blocks(page)
        self.states[slot] = value

    def _wipe_blocks(self, page):
        if self.layout.sharing is not Sharing.NONE:
            blocks = self.layout.blocks_of(page)
            self.kv = {cell: value for cell, value in self.kv.items() if cell[0] not in blocks}

    def _wipe_states(self, page):
        if self.layout.sharing is not Sharing.NONE:
            for slot in self.layout.slots_of(page):
                self.states.pop(slot, None)


class Server:
    """Runs steps in the engine's order. A step's memory changes at its launch, and it is committed later."""

    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.memory = Memory(scheduler.cache.layout)
        self.live = []
        self.in_flight = None
        self.computed_tokens = 0

    def add(self, sequence, priority=0):
        self.live.append(sequence)
        self.scheduler.add(sequence, priority)
        return sequence

    def remove(self, sequence):
        self.live.remove(sequence)
        self.scheduler.remove(sequence)

    def step(self, allowance, accepted=None, looks_ahead=False, launches_ahead=True):
        """With `accepted`, a step without chunks has drafts, of which that many are right."""
        scheduler, in_flight = self.scheduler, self.in_flight
        self.in_flight = None
        if in_flight:
            batch, samples = in_flight
            accepted = None
        else:
            batch = scheduler.schedule(allowance)
            assert batch.token_ids == [sequence.token_ids[-1] for sequence in batch.decoding]
            accepted = None if batch.chunks else accepted
            samples = self._launch(batch, accepted, {})
        if looks_ahead and not batch.chunks and accepted is None:
            following = scheduler.schedule_ahead(allowance)
            if following and launches_ahead:
                self.in_flight = following, self._launch(following, None, samples)
        for sequence in self.live:
            sequence.token_ids += samples.get(sequence, [])[: sequence.max_length - len(sequence.token_ids)]
        scheduler.commit(batch.chunks)
        for sequence in [each for each in self.live if len(each.token_ids) == each.max_length]:
            assert not self.in_flight or sequence not in self.in_flight[0].decoding
            self.remove(sequence)
        return batch

    def finish(self, allowance):
        while self.live:
            self.step(allowance)

    def _launch(self, batch, accepted, uncommitted):
        self.memory.carry_out(batch.cache_commands)
        samples = {}
        depth = 0 if accepted is None else self.memory.layout.max_depth
        decoding = [Chunk(each, at, at + 1) for each, at in zip(batch.decoding, batch.positions, strict=True)]
        for sequence, begin, end in decoding + batch.chunks:
            known = sequence.token_ids + uncommitted.get(sequence, [])
            tokens = known[:end]
            for draft in range(depth):
                tokens.append(next_token(tokens) if draft < accepted else 1 - next_token(tokens))
            ends = range(begin + 1, len(tokens) + 1)
            following = [known[at] if at < len(known) else next_token(tokens[:at]) for at in ends]
            self.memory.compute(sequence, begin, tokens, following, keeps_each_state=depth > 0)
            self.computed_tokens += end - begin
            if end == len(known):
                samples[sequence] = following[end - begin - 1 :][: 1 + min(accepted or 0, depth)]
        return samples
