"""Turns a batch into a Step, in buffers whose addresses never change.

The buffers keep their contents. While a batch has the same rows, a step writes only positions and new blocks.
"""

from array import array
from dataclasses import replace
from itertools import accumulate, compress, count, takewhile
from operator import attrgetter, ne
from typing import NamedTuple

import numpy as np
import torch

from npu_runtime.config import MAX_DEPTH, Drafting
from npu_runtime.runner.batch import Batch, Chunk, Sequence
from npu_runtime.runner.block_pass import BlockPass, BlockShape
from npu_runtime.runner.block_table import BlockTable
from npu_runtime.runner.seats import FLOAT_SETTINGS, INTEGER_SETTINGS, Seating, Seats
from npu_runtime.runner.staging import Staged
from npu_runtime.sampling.randomness import uniforms
from npu_runtime.step import GREEDY, NO_ADAPTER, PADDING_SLOT, Purpose, SamplingBatch, SamplingOptions, Step

# Fields of Step, by what they have one value for.
_PER_TOKEN = ("token_ids", "next_token_ids", "positions", "slots", "active")
_PER_SEQUENCE = ("query_ends", "query_lens", "context_lens", "state_slots")
_PER_SAMPLED_ROW = ("last_rows", "row_slots", "history_places")
_SAMPLING = ("seats", "ban_rows", "lengths", *INTEGER_SETTINGS)
# A draft pass has one token for each sequence. Each pass has its own of the first fields, and all passes
# share the second.
_PER_PASS = ("positions", "slots", "context_lens")
_OF_ALL_PASSES = ("token_ids", "active", "query_ends", "query_lens")
# A step on a CPU evicts NumPy's code from the caches, so a loop is quicker for up to this many tokens.
_MOST_TOKENS_WITHOUT_NUMPY = 16
_revision_of = attrgetter("revision")
_images_of = attrgetter("images")


class StepShape(NamedTuple):
    tokens: int  # drafts included
    sequences: int
    context: int
    depth: int = 0
    prefills: int = 0  # in a step with drafts, the sequences that have none

    @classmethod
    def of(cls, batch: Batch, depth: int) -> "StepShape":
        """The smallest that holds the batch. An empty batch gets one padding row."""
        sequences = max(len(batch), 1)
        prefills = len(batch.chunks) if depth else 0
        context = max([max(batch.positions, default=0) + 1 + depth, *(chunk.end for chunk in batch.chunks)])
        tokens = max(batch.num_tokens, 1) + (sequences - prefills) * depth
        return cls(tokens, sequences, context, depth, prefills)


class PeerSizes(NamedTuple):
    """The largest step among the replicas that share their experts."""

    tokens: int = 0
    rows: int = 0


_ALONE = PeerSizes()


class StepBuffers:
    """The inputs of steps of one shape. Rows that a batch leaves empty become padding rows of one token."""

    def __init__(
        self, seats: Seats, shape: StepShape, options: SamplingOptions | None, windows: tuple[int, ...] = (0,)
    ) -> None:
        """A graph that samples has fixed `options`. Without them, each step gets those of its batch.

        `windows` has an entry for each block table.
        """
        platform = seats.platform
        limits = seats.limits
        self._limits = limits
        self._seats = seats
        self._shape = shape
        self._options = options
        self._head_drafts = limits.head_drafts(shape.depth)
        block = None
        if self._head_drafts and limits.drafting is Drafting.IN_A_BLOCK:
            block = BlockShape(shape.sequences, shape.depth, limits.anchor_drafts)
        self._passes = 0 if block else len(self._head_drafts)
        self._guesses = limits.head_guesses and shape.depth > 0
        self._slot_fields = ["slots", *(f"table {table} slots" for table in range(1, len(windows)))]
        # By row: how many of its tokens are sampled, and the first sampled row that they have.
        self._widths = np.full(shape.sequences, 1 + shape.depth, np.int32)
        self._widths[shape.sequences - shape.prefills :] = 1
        self._first_samples = [0, *accumulate(self._widths.tolist())]
        rows = self._first_samples[-1]
        pass_fields = [f"pass {index} {name}" for index in range(self._passes) for name in _PER_PASS]
        pass_fields += [f"passes {name}" for name in _OF_ALL_PASSES if self._passes]
        integer_shapes = {
            **dict.fromkeys((*_PER_TOKEN, *self._slot_fields), (shape.tokens,)),
            **dict.fromkeys((*_PER_SEQUENCE, *pass_fields), (shape.sequences,)),
            **dict.fromkeys((*_PER_SAMPLED_ROW, *_SAMPLING), (rows,)),
        }
        adapter_shapes = {"adapter_slots": (shape.tokens,), "sampled_adapter_slots": (rows,)}
        if not limits.max_loras:
            adapter_shapes.clear()
        rotary_shapes = {"rotary_positions": (shape.tokens,)} if limits.has_mrope else {}
        integer_shapes |= adapter_shapes | rotary_shapes | (block.fields() if block else {})
        self._integers = Staged(platform, torch.int32, integer_shapes)
        self._floats = Staged(platform, torch.float32, dict.fromkeys(("uniform", *FLOAT_SETTINGS), (rows,)))
        host = self._integers.host
        device = self._integers.device
        self._views = {name: values.data for name, values in host.items()}
        if self._passes:
            host["passes query_ends"][:] = range(1, shape.sequences + 1)
            host["passes query_lens"][:] = 1
        width = limits.blocks_for(shape.context)
        self._tables = [
            BlockTable(platform, shape.sequences, width, limits.block_size, each) for each in windows
        ]
        self._block_pass = BlockPass(platform, block, self._integers, self._tables[0]) if block else None
        fields = (*_PER_TOKEN, *_PER_SEQUENCE, *_PER_SAMPLED_ROW, *adapter_shapes, *rotary_shapes)
        self._tensors = {name: device[name] for name in fields}
        self._sampling = SamplingBatch(
            **{name: device[name] for name in _SAMPLING},
            **self._floats.device,
            history=seats.history,
            banned=seats.banned,
            bias_ids=seats.bias_ids,
            biases=seats.biases,
            max_logprobs=limits.max_logprobs,
            options=options or GREEDY,
            longest=shape.context,
        )
        # By row: the revision of the sequence whose blocks and state slots it has, or 0 for padding.
        self._revisions = [0] * shape.sequences
        self._seating: Seating | None = None
        self._drafting_rows = 0

    def fill(self, batch: Batch, purpose: Purpose) -> Step:
        step = self.write(batch, self._seats.prepare(batch), purpose)
        self.upload(batch)
        return step

    def write(self, batch: Batch, seating: Seating, purpose: Purpose, peers: PeerSizes = _ALONE) -> Step:
        """Writes all but the token ids, on the host. The last upload must have reached the device."""
        host = self._integers.host
        depth = self._shape.depth
        if seating is not self._seating:
            self._lay_out(batch, seating)
        self._write_changed_rows(batch)
        self._write_positions(batch)
        if batch.drafts and seating.options.banned:
            self._write_draft_masks(batch)
        if seating.options.random:
            self._floats.host["uniform"][:] = uniforms(
                self._random_keys, host["lengths"] - host["prompt_lens"]
            )
        context_lens = tuple(self._views["context_lens"])
        sampling = self._sampling
        if self._options is None:
            sampling = replace(sampling, options=seating.options, longest=max(context_lens))
        table = self._tables[0]
        step = Step(
            purpose=purpose,
            depth=depth,
            **self._tensors,
            block_table=table.device,
            sampling=sampling,
            peer_tokens=max(peers.tokens, self._query_ends[-1]),
            host_query_ends=self._query_ends,
            host_context_lens=context_lens,
            host_block_table=table.host,
            draft_passes=(),
            guess_pass=None,
            num_prefills=self._shape.prefills,
            images=(),
            other_tables=(),
            cut=None,
            window=table.window,
        )
        if not (self._head_drafts or self._guesses) and len(self._tables) == 1:
            return step
        begins = batch.positions[: self._drafting_rows]
        for index in range(self._passes):
            self._write_pass(index, begins)
        passes = tuple(self._describe_pass(index, step, peers) for index in range(self._passes))
        if self._block_pass:
            passes = self._block_pass.write(step, np.array(begins, np.int32))
        # A head's RoPE uses `positions`, even where images shift the model's.
        for_head = step if step.rotary_positions is None else replace(step, rotary_positions=None)
        return replace(
            step,
            draft_passes=passes,
            guess_pass=for_head if self._guesses else None,
            other_tables=tuple(self._on_table(index, step) for index in range(1, len(self._tables))),
        )

    def upload(self, batch: Batch) -> None:
        """Adds the token ids to what `write` wrote, and starts the copy to the device."""
        token_ids = self._with_drafts(batch) if self._shape.depth else batch.token_ids
        if batch.chunks:
            token_ids = token_ids.copy()
            for sequence, begin, end in batch.chunks:
                token_ids += sequence.token_ids[begin:end]
        self._views["token_ids"][: self._real_tokens] = memoryview(array("i", token_ids))
        if self._block_pass:
            self._block_pass.upload(batch.token_ids[: self._drafting_rows])
        elif self._limits.has_draft_head:
            self._write_next_tokens(batch)
        self._integers.upload()
        self._floats.upload()
        for table in self._tables:
            table.upload()

    def _with_drafts(self, batch: Batch) -> list[int]:
        """The decoding rows' tokens. Where neither the host nor a head has a draft, any token will do."""
        depth = self._shape.depth
        made = self._head_drafts
        token_ids = []
        for row, token_id in enumerate(batch.token_ids):
            known = batch.drafts[row].token_ids if batch.drafts else ()
            first_placeholder = -1 - row * len(made) + made.start
            token_ids += [token_id, *known]
            token_ids += [first_placeholder - at if at in made else 0 for at in range(len(known), depth)]
        return token_ids

    def _lay_out(self, batch: Batch, seating: Seating) -> None:
        """Writes what changes only with the rows."""
        host = self._integers.host
        shape = self._shape
        rows = len(batch)
        query_lens = host["query_lens"]
        query_ends = host["query_ends"]
        query_lens[:] = 1 + shape.depth
        query_lens[len(batch.decoding) : rows] = [end - begin for _, begin, end in batch.chunks]
        np.cumsum(query_lens, out=query_ends)
        self._query_ends = tuple(query_ends.tolist())
        # For each token: its sequence's row, and its place among that row's tokens.
        self._owners = np.arange(shape.sequences).repeat(query_lens)
        self._offsets = np.arange(shape.tokens, dtype=np.int32) - (query_ends - query_lens).repeat(query_lens)
        self._real_tokens = self._query_ends[rows - 1] if rows else 0
        host["token_ids"][self._real_tokens :] = 0
        for name in self._slot_fields:
            host[name][self._real_tokens :] = np.arange(shape.tokens - self._real_tokens)
        host["active"][:] = self._owners < rows
        if self._head_drafts:
            # For a head's passes, further rows and prefills are padding.
            self._drafting_rows = len(set(batch.decoding))
        if self._passes:
            host["passes active"][:] = np.arange(shape.sequences) < self._drafting_rows
        for index in range(self._passes):
            padding = slice(self._drafting_rows, None)
            host[f"pass {index} positions"][padding] = 0
            host[f"pass {index} context_lens"][padding] = 1
            host[f"pass {index} slots"][padding] = np.arange(shape.sequences - self._drafting_rows)
        # A row's samples are those of its last tokens.
        to_tokens = (query_ends - self._first_samples[1:]).repeat(self._widths)
        host["last_rows"][:] = np.arange(len(to_tokens)) + to_tokens
        if self._limits.max_loras:
            self._write_adapter_slots(batch)
        self._write_settings(seating)
        self._seating = seating

    def _write_adapter_slots(self, batch: Batch) -> None:
        host = self._integers.host
        by_row = np.full(self._shape.sequences, NO_ADAPTER, np.int32)
        by_row[: len(batch)] = [sequence.adapter_slot for sequence in batch.sequences]
        host["adapter_slots"][:] = by_row.take(self._owners)
        host["sampled_adapter_slots"][:] = host["adapter_slots"].take(host["last_rows"])

    def _write_settings(self, seating: Seating) -> None:
        """Copies each sampled row's settings from its seat."""
        host = self._integers.host
        seats = self._seats
        real_seats = seating.sampling_seats.repeat(self._widths[: len(seating.sampling_seats)])
        row_seats = host["seats"]
        row_seats[:] = seats.spare
        row_seats[: len(real_seats)] = real_seats
        host["ban_rows"][:] = row_seats
        for name, values in zip(INTEGER_SETTINGS, seats.integers.take(row_seats, axis=1), strict=True):
            host[name][:] = values
        for name, values in zip(FLOAT_SETTINGS, seats.floats.take(row_seats, axis=1), strict=True):
            self._floats.host[name][:] = values
        self._random_keys = seats.random_keys.take(row_seats)

    def _write_draft_masks(self, batch: Batch) -> None:
        views = self._views
        for row, (sequence, drafts) in enumerate(zip(batch.decoding, batch.drafts, strict=True)):
            for sample, allowed in enumerate(drafts.allowed, start=self._first_samples[row]):
                views["ban_until"][sample] = 0 if allowed is None else views["lengths"][sample] + 1
                if allowed is not None:
                    views["ban_rows"][sample] = self._seats.ban_row(sequence.seat, allowed)

    def _write_changed_rows(self, batch: Batch) -> None:
        """Writes the blocks and state slots of the rows whose sequence has changed. Few do in a step."""
        sequences = batch.sequences
        revisions = list(map(_revision_of, sequences))
        places = {row: drafts.place for row, drafts in enumerate(batch.drafts) if drafts.place}
        for row, place in places.items():
            # A further row has other state slots than its sequence's first, so it needs a number of its own.
            revisions[row] = -(revisions[row] * (1 + MAX_DEPTH) + place)
        revisions += [0] * (self._shape.sequences - len(sequences))
        for row in compress(count(), map(ne, revisions, self._revisions)):
            if self._block_pass:
                self._block_pass.write_blocks(row, sequences[row].block_tables[0] if revisions[row] else [])
            if not revisions[row]:
                for table in self._tables:
                    table.write(row, [])
                self._write_state_slots(row, (PADDING_SLOT,) * (1 + self._shape.depth))
                continue
            sequence = sequences[row]
            for table, blocks in zip(self._tables, sequence.block_tables, strict=True):
                table.write(row, blocks)
            if sequence.state_slots:
                self._write_state_slots(row, sequence.state_slots[places.get(row, 0) :])
        self._revisions = revisions

    def _write_state_slots(self, row: int, slots: tuple[int, ...]) -> None:
        """A sequence's first token overwrites its current state, and each draft takes its next slot."""
        views = self._views
        first, end = self._first_samples[row : row + 2]
        views["state_slots"][row] = slots[0]
        views["row_slots"][first:end] = memoryview(array("i", slots[: end - first]))

    def _write_positions(self, batch: Batch) -> None:
        """Writes each token's position, and where its key and value go in each block table."""
        begins = batch.positions + [chunk.begin for chunk in batch.chunks]
        for table in self._tables:
            if table.window:
                table.slide_window(begins)
        samples_every_token = self._shape.tokens == self._first_samples[-1]
        if samples_every_token and self._shape.tokens <= _MOST_TOKENS_WITHOUT_NUMPY:
            self._write_positions_in_loops(begins)
        else:
            self._write_positions_with_numpy(begins)
        if self._limits.has_mrope:
            self._write_rotary_positions(batch.sequences, begins)

    def _write_rotary_positions(self, sequences: list[Sequence], begins: list[int]) -> None:
        """Between images and after them, RoPE is the usual one at an offset. A step with an image's own
        tokens does not read these.
        """
        rotary = self._views["rotary_positions"]
        rotary[:] = self._views["positions"]
        for row in compress(count(), map(_images_of, sequences)):
            offset = sequences[row].rotary_offset_at(begins[row])
            for token in range(self._query_ends[row - 1] if row else 0, self._query_ends[row]):
                rotary[token] += offset

    def _write_positions_in_loops(self, begins: list[int]) -> None:
        """For a step that samples at each of its tokens."""
        views = self._views
        tokens = []
        padding = [0] * (self._shape.sequences - len(begins))
        for row, begin in enumerate(begins + padding):
            end = begin + views["query_lens"][row]
            views["context_lens"][row] = end
            tokens += [(row, position) for position in range(begin, end)]
        for token, (_, position) in enumerate(tokens):
            views["positions"][token] = position
            views["lengths"][token] = position + 1
            if self._shape.depth:
                views["history_places"][token] = views["seats"][token] * self._limits.max_positions + position
        for name, table in zip(self._slot_fields, self._tables, strict=True):
            for token, (row, position) in enumerate(tokens[: self._real_tokens]):
                views[name][token] = table.slot(row, position)

    def _write_positions_with_numpy(self, begins: list[int]) -> None:
        host = self._integers.host
        padded = np.zeros(self._shape.sequences, np.int32)
        padded[: len(begins)] = begins
        np.add(padded, host["query_lens"], out=host["context_lens"])
        np.add(padded.take(self._owners), self._offsets, out=host["positions"])
        real = self._real_tokens
        for name, table in zip(self._slot_fields, self._tables, strict=True):
            host[name][:real] = table.slots(self._owners[:real], host["positions"][:real])
        if self._shape.depth:
            sampled_positions = host["positions"].take(host["last_rows"])
            np.add(sampled_positions, 1, out=host["lengths"])
            host["history_places"][:] = host["seats"] * self._limits.max_positions + sampled_positions
        else:
            host["lengths"][:] = host["context_lens"]

    def _on_table(self, index: int, step: Step) -> Step:
        table = self._tables[index]
        slots = self._integers.device[self._slot_fields[index]]
        return replace(
            step, slots=slots, block_table=table.device, host_block_table=table.host, window=table.window
        )

    def _write_next_tokens(self, batch: Batch) -> None:
        views = self._views
        following = views["next_token_ids"]
        following[:-1] = views["token_ids"][1:]
        if len(views["last_rows"]) <= _MOST_TOKENS_WITHOUT_NUMPY:
            for sample, token in enumerate(views["last_rows"]):
                following[token] = -1 - sample
        else:
            host = self._integers.host
            host["next_token_ids"][host["last_rows"]] = -1 - np.arange(len(host["last_rows"]))
        for chunk, end in zip(batch.chunks, self._query_ends[len(batch.decoding) :], strict=False):
            if not chunk.samples:
                following[end - 1] = chunk.sequence.token_ids[chunk.end]
        if self._passes:
            # The first pass starts from the token before the first draft that the head makes.
            starts = views["token_ids"][self._head_drafts.start :: 1 + self._shape.depth]
            views["passes token_ids"][: self._drafting_rows] = starts[: self._drafting_rows]

    def _write_pass(self, index: int, begins: list[int]) -> None:
        """A head that reads the model's states pairs each token with the position before it."""
        first = self._head_drafts.start - (self._limits.drafting is Drafting.FROM_STATES)
        table = self._tables[0]
        rows = len(begins)
        names = [f"pass {index} {name}" for name in _PER_PASS]
        if rows <= _MOST_TOKENS_WITHOUT_NUMPY:
            positions, slots, context_lens = (self._views[name] for name in names)
            for row, begin in enumerate(begins):
                position = max(begin + first, 0) + index
                positions[row] = position
                slots[row] = table.slot(row, position)
                context_lens[row] = position + 1
        else:
            by_row = np.maximum(np.array(begins, np.int32) + first, 0) + index
            columns = (by_row, table.slots(np.arange(rows), by_row), by_row + 1)
            for name, values in zip(names, columns, strict=True):
                self._integers.host[name][:rows] = values

    def _describe_pass(self, index: int, step: Step, peers: PeerSizes) -> Step:
        device = self._integers.device
        context_lens = self._views[f"pass {index} context_lens"]
        return replace(
            step,
            depth=0,
            num_prefills=0,
            token_ids=device["passes token_ids"],
            active=device["passes active"],
            query_ends=device["passes query_ends"],
            query_lens=device["passes query_lens"],
            positions=device[f"pass {index} positions"],
            rotary_positions=None,
            slots=device[f"pass {index} slots"],
            context_lens=device[f"pass {index} context_lens"],
            peer_tokens=max(peers.rows, len(context_lens)),
            host_query_ends=tuple(range(1, len(context_lens) + 1)),
            host_context_lens=tuple(context_lens),
        )


def describe_step(
    seats: Seats,
    chunks: list[Chunk],
    purpose: Purpose,
    options: SamplingOptions | None = None,
    depth: int = 0,
    windows: tuple[int, ...] = (0,),
) -> Step:
    """A step of exactly these chunks, in buffers of its own. By default it has the options that they use.

    With a depth, the first chunks that have one token decode, and get drafts.
    """
    batch = Batch(chunks=chunks)
    seating = seats.prepare(batch)
    if depth:
        single = list(takewhile(lambda chunk: chunk.end - chunk.begin == 1, chunks))
        batch = Batch(chunks=chunks[len(single) :])
        for sequence, begin, _ in single:
            batch.decoding.append(sequence)
            batch.positions.append(begin)
            batch.token_ids.append(sequence.token_ids[begin])
    buffers = StepBuffers(seats, StepShape.of(batch, depth), options, windows)
    step = buffers.write(batch, seating, purpose)
    buffers.upload(batch)
    return step
