"""Data-parallel training. Every rank loads the whole batch, so plugins and metrics see what one process would."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from lightning.fabric import Fabric
from torch import Tensor, nn

from crwn_avalanche.avalanche.strategies.hardware import gather, total
from crwn_avalanche.data.batches import share_of


def shared_logits(fabric: Fabric, size: int, logits_of: Callable[[slice], Tensor]) -> Tensor:
    """Return the logits of a whole batch, of which this rank computes, and later differentiates, its share."""
    rows = share_of(size, fabric.global_rank, fabric.world_size)
    mine = logits_of(rows) if rows.stop > rows.start else logits_of(slice(0, 1))[:0]
    whole = mine.new_zeros(size, mine.shape[1]).detach()
    whole[rows] = mine.detach()
    whole = total(fabric, whole).requires_grad_()
    # The bracket adds zero and carries the gradient. Gradients are averaged, so that a plugin's penalty,
    # which every rank computes in full, counts once; the factor makes the shares add up all the same.
    own = whole[rows] + fabric.world_size * (mine - mine.detach())
    return torch.cat([whole[: rows.start], own, whole[rows.stop :]])


def average_gradients(fabric: Fabric, parameters: Sequence[Tensor], some_unused: bool) -> None:
    """Average the gradients over the ranks.

    With ``some_unused``, a parameter that no rank used keeps no gradient, so momentum cannot move it.
    """
    if not parameters:
        return
    pieces = [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters]
    flags = pieces[0].new_tensor([p.grad is not None for p in parameters] if some_unused else [])
    *gradients, uses = total(fabric, torch.cat([*pieces, flags])).split([*map(len, pieces), len(flags)])
    for parameter, gradient, used in zip(
        parameters, gradients, uses.tolist() or itertools.repeat(1), strict=False
    ):
        parameter.grad = gradient.view_as(parameter) / fabric.world_size if used else None


def average_statistics(fabric: Fabric, model: nn.Module) -> None:
    """Average the statistics of the batch norms in training, each of which has seen its own rank's shares alone."""
    for norm in model.modules():
        if norm.training and vars(norm).get("track_running_stats"):
            for statistic in filter(Tensor.is_floating_point, norm.buffers()):
                total(fabric, statistic).div_(fabric.world_size)


def with_logits(
    fabric: Fabric, batches: Iterable[Any], logits_of: Callable[[Any], Tensor]
) -> Iterator[tuple[Any, Tensor]]:
    """Yield each batch with its logits. Ranks take whole batches in turn, so those match one process's exactly."""
    remaining, ranks = iter(batches), fabric.world_size
    while group := list(itertools.islice(remaining, 16 * ranks)):
        results = gather(fabric, [logits_of(batch).cpu() for batch in group[fabric.global_rank :: ranks]])
        for i, batch in enumerate(group):
            yield batch, results[i % ranks][i // ranks].to(fabric.device)
