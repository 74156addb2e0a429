"""Repetition penalty and greedy selection of tokens from logits."""

import torch

_BLOCK_SIZE = 1024


def apply_repetition_penalty(logits: torch.Tensor, seen_tokens: torch.Tensor, penalty: float | torch.Tensor) -> None:
    """Update `logits` in place. `seen_tokens` is [row, count], and `penalty` is a scalar or [row, 1]."""
    scores = logits.gather(1, seen_tokens)
    logits.scatter_(1, seen_tokens, torch.where(scores > 0, scores / penalty, scores * penalty).to(logits.dtype))


def select_greedy_tokens(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each row's most probable token and its log-probability."""
    if logits.is_cuda:
        return select_greedy_tokens_blockwise(logits)
    log_probs = logits.log_softmax(-1, dtype=torch.float32)
    tokens = torch.from_numpy(log_probs.numpy().argmax(-1))  # Faster than torch's argmax.
    return tokens, log_probs.gather(1, tokens[:, None])[:, 0]


def select_greedy_tokens_blockwise(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Reduce in two stages: a GPU would assign each row, of up to 262,144 logits, to a single multiprocessor."""
    padded = torch.nn.functional.pad(logits, (0, -logits.shape[1] % _BLOCK_SIZE), value=-1e30)
    blocks = padded.view(len(logits), -1, _BLOCK_SIZE)
    block_maxima, indices = blocks.max(-1)
    maximum, block = block_maxima.float().max(-1, keepdim=True)
    total = (blocks - maximum[..., None]).exp_().sum(-1).sum(-1)
    return (block * _BLOCK_SIZE + indices.gather(1, block))[:, 0], -total.log()
