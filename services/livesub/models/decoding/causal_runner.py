"""Continuous batching for a decoder-only model, with a KV cache for each stream."""

from collections.abc import AsyncGenerator, Sequence
from typing import Any

import torch

from livesub.models.accel.cuda_graphs import release_cached_memory
from livesub.models.decoding.batch import SequenceInput
from livesub.models.decoding.decoding_state import DecodingState, Head
from livesub.models.decoding.forward_pass import create_forward_pass
from livesub.models.decoding.slot_allocator import Slot, SlotAllocator
from livesub.runtime.thread_executor import Batcher, ThreadExecutor


class CausalRunner:
    """`model` is a transformers causal LM that was loaded with `PACKED_ATTENTION`."""

    failure_reason = ""

    def __init__(
        self,
        model: Any,
        heads: Sequence[Head],
        max_slots: int,
        context_length: int,
        executor: ThreadExecutor,
        use_cuda_graphs: bool = True,
        is_batch_invariant: bool = False,
    ) -> None:
        """If `is_batch_invariant`, sharing a pass changes no result, so all requests do."""
        self.context_length, self._is_batch_invariant = context_length, is_batch_invariant
        self.forward_pass = executor.submit_job(
            lambda: create_forward_pass(model, heads, context_length, use_cuda_graphs)
        ).result()
        self._head_indices = {head: index for index, head in enumerate(heads)}
        self.allocator = SlotAllocator(
            self.forward_pass.layout,
            max_slots,
            on_free=lambda: executor.submit_job(lambda: release_cached_memory(blocking=False)),
        )
        self._batcher = Batcher(self._run_requests, executor, max_batch_size=max_slots)

    async def run_decoding(self, state: DecodingState) -> AsyncGenerator[None]:
        """Yield after each pass. The next pass starts only when the consumer resumes the generator."""
        state.check_context_length(self.context_length)
        async with self.allocator.claim_slot(state.stream) as slot:
            while not state.finished:
                await self._batcher.submit_item((state, slot))
                yield

    async def close(self) -> None:
        """No resource outlives the process."""

    @torch.inference_mode()
    def _run_requests(self, requests: list[tuple[DecodingState, Slot]]) -> list[None]:
        requests = sorted(requests, key=lambda request: request[0].batchable)
        sequences = [self._prepare_sequence(state, slot) for state, slot in requests]
        for (state, slot), output in zip(requests, self.forward_pass.run_sequences(sequences), strict=True):
            attention = None
            if output.attention is not None:
                attention = output.attention[:, [self._head_indices[head] for head in state.heads]]
            state.accept_tokens(output.tokens, output.log_probs, attention)
            slot.tokens = (state.prompt + state.output)[: state.cached_length]
        return [None] * len(requests)

    def _prepare_sequence(self, state: DecodingState, slot: Slot) -> SequenceInput:
        """Plan the next pass, and truncate `slot.tokens` to what stays valid if that pass fails."""
        is_first_pass, move = not state.cached_length, None
        if is_first_pass:
            prompt = state.prompt[: state.embeddings_start + 1 or None]
            donor = slot
            if state.batchable and not slot.tokens:
                donor = max((slot, *self.allocator.slots), key=lambda other: other.match_prefix(prompt))
            # Earlier sentences, which precede the source, keep the keys and values that they were drafted with.
            approximate_length = (state.source_span.start or 0) if state.refresh_count else 0
            state.cached_length = donor.match_prefix(prompt, approximate_length)
            slot.cache.reserve_positions(len(state.prompt))
            if donor is not slot:
                slot.cache.copy_prefix(donor.cache, state.cached_length)
            if self.forward_pass.decoder.can_move_keys:
                move = slot.match_suffix(state, state.cached_length)
            slot.tokens, slot.suffix_start = prompt[: state.cached_length], state.source_span.stop
            slot.exact_length = move.target if move else len(prompt) - (state.embeddings is not None)
        start, tokens = state.cached_length, state.prepare_next_pass()
        positions = list(range(start, start + len(tokens)))
        slot.cache.reserve_positions(positions[-1] + 1)
        if move:
            reused = slice(move.target - start, move.target - start + move.length)
            del tokens[reused], positions[reused]
        return SequenceInput(
            slot.cache,
            tokens,
            positions,
            range(len(tokens) - state.logit_row_count, len(tokens)),
            move if move and move.source != move.target else None,
            state.embeddings if is_first_pass else None,
            state.embeddings_start - start,
            state.repetition_penalty,
            state.build_seen_tokens() if state.repetition_penalty != 1 else None,
            bool(state.heads),
            state.batchable or self._is_batch_invariant,
        )
