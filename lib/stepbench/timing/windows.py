"""How much of an attention its mask leaves.

An attention is counted as if each query saw as many keys as the one that sees most. That is the
window of a sliding one, and all keys under a causal mask, as in the PaLM paper's MFU.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

IN_FULL = "the attention's mask is counted in full, so the MFU is too high if it hides many keys"
HIDDEN = -1e4  # A score at or below this was masked.
MAX_QUERIES = 256  # that are looked at
CAUSAL_SHARE = 0.45  # Under a causal mask, the mean query sees half of what the last one does.


class Window(NamedTuple):
    share: float = 1.0  # of the keys
    is_all: bool = True  # whether the window is all that the mask does, apart from being causal
    skips: bool = False  # whether the kernel leaves out the hidden keys


def _queries(count: int, device: torch.device) -> Tensor:
    return torch.linspace(0, count - 1, min(count, MAX_QUERIES), device=device).long()


def _of_seen(seen: Tensor, skips: bool = False) -> Window:
    keys = seen.sum(-1).float()
    most = float(keys.max())
    return Window(most / seen.shape[-1], float(keys.mean()) >= CAUSAL_SHARE * most, skips)


def _of_mask(mask: Tensor) -> Window:
    mask = torch.atleast_2d(mask[tuple(slice(None if step else 1) for step in mask.stride())])
    some = mask.index_select(-2, _queries(mask.shape[-2], mask.device))
    return _of_seen(some if some.dtype == torch.bool else some > HIDDEN)


def _of_flex(given: dict[str, Any]) -> Window:
    query, keys = given["query"], given["key"].shape[-2]
    batch, heads = (torch.arange(size, device=query.device) for size in query.shape[:2])
    places = [batch[:4], heads, _queries(query.shape[-2], query.device)]
    places.append(torch.arange(keys, device=query.device))
    sees, buffers = given["block_mask"][-1], given.get("mask_mod_other_buffers", ())
    grid = [each.view(-1, *[1] * (3 - at)) for at, each in enumerate(places)]
    seen = sees(*grid, *buffers)
    change, buffers = (
        given.get("score_mod") or given["fw_graph"],
        given.get("score_mod_other_buffers", ()),
    )
    kept = change(query.new_zeros(1, 1, 1, keys), *grid, *buffers) > HIDDEN
    return _of_seen(seen & kept, skips=bool(kept.all()))


def of_attention(given: dict[str, Any]) -> Window:
    """Return the window of an attention kernel that was given these arguments, by their names."""
    try:
        if "block_mask" in given:
            return _of_flex(given)
        mask = given.get("attn_mask", given.get("attn_bias", given.get("bias")))
        if isinstance(mask, Tensor) and mask.numel():
            return _of_mask(mask)
    except Exception:  # Its values cannot be read, or the user's function takes no such grid.
        return Window(is_all=False)
    sizes = [size for name, size in given.items() if "window" in name and size is not None]
    return Window(
        is_all=given.get("mask") is None and all(size in (-1, [-1, -1]) for size in sizes)
    )


def hides_keys(scores: Tensor) -> bool:
    """Whether the input of a softmax is that of an attention under more than a causal mask."""
    if scores.ndim < 3 or scores.is_meta or scores.is_nested or min(scores.shape[-2:]) < 2:
        return False
    window = _of_mask(scores[:, :1] if scores.ndim > 3 else scores) if scores.numel() else Window()
    return window.share < 1 or not window.is_all
