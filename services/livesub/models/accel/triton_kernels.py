"""The decoder's Triton kernels. Each token addresses its own KV cache, so a CUDA graph serves any mix of sequences.

A cache begins at `origin + offset * ADDRESS_UNIT` and has the layout of `CacheLayout`. With `PDL` (programmatic
dependent launch), a kernel starts while its predecessor runs, and may read only weights and the pass's input table
before `_wait_for_predecessor`.
"""

# Triton compiles a kernel's annotations, so only its constants have any.
# mypy: disable-error-code="untyped-decorator, no-untyped-def"
# fmt: off

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

ADDRESS_UNIT = tl.constexpr(16)  # Elements. The multiplication tells the compiler that caches are aligned.


@triton.jit
def _launch_successor(PDL: tl.constexpr):
    if PDL:
        gdc_launch_dependents()


@triton.jit
def _wait_for_predecessor(PDL: tl.constexpr):
    if PDL:
        gdc_wait()


@triton.jit
def _activate(gate, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        return gate * tl.sigmoid(gate)
    else:  # GELU's tanh approximation.
        return gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))


@triton.jit
def multiply_matrix_vector(
    weight, vector, factor, output, OUTPUT_WIDTH: tl.constexpr, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr,
    ROWS: tl.constexpr, ACTIVATION: tl.constexpr, PDL: tl.constexpr,
):
    """Compute `ROWS` outputs. `ACTIVATION` makes them gates for `factor`, or else for the second half of `weight`."""
    _launch_successor(PDL)
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED_WIDTH)[None, :]
    pointers = weight + rows[:, None].to(tl.int64) * WIDTH + columns
    mask = (rows[:, None] < OUTPUT_WIDTH) & (columns < WIDTH)
    weights = tl.load(pointers, mask, other=0.0, eviction_policy="evict_first")
    if ACTIVATION is not None and factor is None:
        factor_weights = tl.load(pointers + OUTPUT_WIDTH * WIDTH, mask, other=0.0, eviction_policy="evict_first")
    _wait_for_predecessor(PDL)
    inputs = tl.load(vector + columns, columns < WIDTH, other=0.0).to(tl.float32)
    results = tl.sum(weights.to(tl.float32) * inputs, 1)
    if ACTIVATION is not None:
        if factor is None:
            factors = tl.sum(factor_weights.to(tl.float32) * inputs, 1)
        else:
            factors = tl.load(factor + rows, rows < OUTPUT_WIDTH).to(tl.float32)
        results = _activate(results, ACTIVATION) * factors
    tl.store(output + rows, results, rows < OUTPUT_WIDTH)


@triton.jit
def apply_gate(
    gate, factor, output, gate_stride, factor_stride,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ACTIVATION: tl.constexpr, PDL: tl.constexpr,
):
    _launch_successor(PDL)
    token, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    _wait_for_predecessor(PDL)
    gates = tl.load(gate + token * gate_stride + columns, columns < WIDTH).to(tl.float32)
    factors = tl.load(factor + token * factor_stride + columns, columns < WIDTH).to(tl.float32)
    tl.store(output + token * WIDTH + columns, _activate(gates, ACTIVATION) * factors, columns < WIDTH)


@triton.jit
def add_residual(
    hidden, update, update_weight, output_weight, output, normalised, scale, epsilon,
    WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr, PDL: tl.constexpr,
):
    _launch_successor(PDL)
    columns = tl.arange(0, PADDED_WIDTH)
    mask, elements = columns < WIDTH, tl.program_id(0) * WIDTH + columns
    if update_weight is not None:
        update_weights = tl.load(update_weight + columns, mask, other=0.0)
    if output_weight is not None:
        output_weights = tl.load(output_weight + columns, mask, other=0.0)
    _wait_for_predecessor(PDL)
    updates = tl.load(update + elements, mask, other=0.0).to(tl.float32)
    sums = tl.load(hidden + elements, mask, other=0.0).to(tl.float32)
    if update_weight is not None:
        updates *= tl.rsqrt(tl.sum(updates * updates) / WIDTH + epsilon) * update_weights
    sums = (sums + updates) * scale
    tl.store(output + elements, sums, mask)
    if output_weight is not None:
        tl.store(normalised + elements, sums * tl.rsqrt(tl.sum(sums * sums) / WIDTH + epsilon) * output_weights, mask)


@triton.jit
def store_keys(
    vectors, norm_weight, rope_table, queries, origin, offsets, capacities, positions, layer_offset, sin_offset,
    epsilon, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, NORM_HEADS: tl.constexpr, DIM: tl.constexpr,
    BLOCK: tl.constexpr, PADDED_DIM: tl.constexpr, PDL: tl.constexpr,
):
    """Normalise and rotate `BLOCK` heads of one token, and write them to `queries` and to the cache."""
    _launch_successor(PDL)
    token = tl.program_id(0)
    heads, dims = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, PADDED_DIM)[None, :]
    paired_dims = (dims + DIM // 2) % DIM
    mask = (heads < HEADS + 2 * KV_HEADS) & (dims < DIM)
    position = tl.load(positions + token)
    cache = origin + tl.load(offsets + token) * ADDRESS_UNIT + position * DIM + dims
    cache += (layer_offset + (heads - HEADS) * DIM) * tl.load(capacities + token)
    if norm_weight is not None:
        weights = tl.load(norm_weight + heads * DIM + dims, mask & (heads < NORM_HEADS), other=1.0)
        paired_weights = tl.load(norm_weight + heads * DIM + paired_dims, mask & (heads < NORM_HEADS), other=1.0)
    if rope_table is not None:
        cos = tl.load(rope_table + position * DIM + dims, dims < DIM)
        sin = tl.load(rope_table + sin_offset + position * DIM + dims, dims < DIM)
    _wait_for_predecessor(PDL)
    vectors += (token * (HEADS + 2 * KV_HEADS) + heads) * DIM
    results = tl.load(vectors + dims, mask, other=0.0).to(tl.float32)
    paired = tl.load(vectors + paired_dims, mask, other=0.0).to(tl.float32)
    if norm_weight is not None:
        scales = tl.where(heads < NORM_HEADS, tl.rsqrt(tl.sum(results * results, 1)[:, None] / DIM + epsilon), 1.0)
        results, paired = results * scales * weights, paired * scales * paired_weights
    if rope_table is not None:
        results = tl.where(heads < HEADS + KV_HEADS, results * cos + paired * sin, results)
    tl.store(queries + (token * HEADS + heads) * DIM + dims, results, mask & (heads < HEADS))
    tl.store(cache, results, mask & (heads >= HEADS))


@triton.jit
def compute_attention(
    queries, output, origin, offsets, capacities, positions, tile_starts, tile_lengths, layer_offset, scale, window,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):
    """Attend from a tile of one sequence's tokens and the `GROUP` query heads of one KV head, with online softmax."""
    _launch_successor(PDL)
    tile, kv_head = tl.program_id(0), tl.program_id(1)
    first, length = tl.load(tile_starts + tile), tl.load(tile_lengths + tile)
    rows, dims = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED_DIM)[None, :]
    tokens, is_query = first + rows // GROUP, rows // GROUP < length
    query_positions = tl.load(positions + tokens, is_query, other=-1).to(tl.int32)
    start, end = tl.maximum(tl.load(positions + first).to(tl.int32) + 1 - window, 0), tl.max(query_positions) + 1
    capacity = tl.load(capacities + first)
    keys = origin + tl.load(offsets + first) * ADDRESS_UNIT + (layer_offset + kv_head * DIM) * capacity
    values = keys + KV_HEADS * DIM * capacity
    _wait_for_predecessor(PDL)
    if length > 0:
        elements = ((tokens * KV_HEADS + kv_head) * GROUP + rows % GROUP) * DIM + dims
        vectors = tl.load(queries + elements, is_query & (dims < DIM), other=0.0)
        maxima, totals = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
        sums = tl.zeros([ROWS, PADDED_DIM], tl.float32)
        for block_start in range(start, end, BLOCK):
            key_positions = block_start + tl.arange(0, BLOCK)
            entries, mask = key_positions[:, None] * DIM + dims, (key_positions[:, None] < end) & (dims < DIM)
            logits = tl.dot(vectors, tl.trans(tl.load(keys + entries, mask, other=0.0)), input_precision="ieee")
            distances = query_positions - key_positions[None, :]
            logits = tl.where((distances >= 0) & (distances < window), logits * scale, float("-inf"))
            new_maxima = tl.maximum(maxima, tl.max(logits, 1))
            weights, decay = tl.exp(logits - new_maxima[:, None]), tl.exp(maxima - new_maxima)
            block = tl.load(values + entries, mask, other=0.0)
            sums = sums * decay[:, None] + tl.dot(weights.to(block.dtype), block, input_precision="ieee")
            maxima, totals = new_maxima, totals * decay + tl.sum(weights, 1)
        tl.store(output + elements, sums / tl.maximum(totals, 1.0)[:, None], is_query & (dims < DIM))


@triton.jit
def compute_attention_logits(
    queries, indices, output, origin, offsets, capacities, positions, query_stride, output_stride, head_offset,
    scale, window, context_length, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):
    """Compute one head's logits for one logit row and `BLOCK` keys. Masked keys get -inf."""
    _launch_successor(PDL)
    row, dims = tl.program_id(0), tl.arange(0, PADDED_DIM)[None, :]
    key_positions = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    distances = tl.load(positions + row) - key_positions
    is_visible = (distances >= 0) & (distances < window)
    keys = origin + tl.load(offsets + row) * ADDRESS_UNIT + head_offset * tl.load(capacities + row)
    token = row if indices is None else tl.load(indices + row)
    _wait_for_predecessor(PDL)
    query = tl.load(queries + token * query_stride + dims, dims < DIM, other=0.0).to(tl.float32)
    block = tl.load(keys + key_positions[:, None] * DIM + dims, is_visible[:, None] & (dims < DIM), other=0.0)
    logits = tl.where(is_visible, tl.sum(query * block.to(tl.float32), 1) * scale, float("-inf"))
    tl.store(output + row * output_stride + key_positions, logits, key_positions < context_length)


@triton.jit
def move_positions(
    moves, rope_table, origin, group_offset, sin_offset,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr,
):
    """Apply one row of `moves` (offset, capacity, source, target, length) to one head's keys or values."""
    moves += tl.program_id(0) * 5
    head, dims = tl.program_id(1), tl.arange(0, PADDED_DIM)[None, :]
    source, target, length = tl.load(moves + 2), tl.load(moves + 3), tl.load(moves + 4)
    cache = origin + tl.load(moves) * ADDRESS_UNIT + (group_offset + head * DIM) * tl.load(moves + 1)
    if rope_table is not None:
        angles, scale = rope_table + tl.abs(target - source) * DIM + dims, tl.load(rope_table)
        cos = tl.load(angles, dims < DIM) / scale
        sin = tl.load(angles + sin_offset, dims < DIM) / tl.where(target > source, scale, -scale)
    for block_start in range(0, length, BLOCK):
        indices = block_start + tl.arange(0, BLOCK)[:, None]
        mask = (indices < length) & (dims < DIM)
        indices = tl.where(target > source, length - 1 - indices, indices)  # The ranges may overlap, as in memmove.
        entries = tl.load(cache + (source + indices) * DIM + dims, mask).to(tl.float32)
        if rope_table is not None:
            paired = tl.load(cache + (source + indices) * DIM + (dims + DIM // 2) % DIM, mask).to(tl.float32)
            entries = tl.where(head // KV_HEADS % 2 == 0, entries * cos + paired * sin, entries)
        tl.debug_barrier()
        tl.store(cache + (target + indices) * DIM + dims, entries, mask)
