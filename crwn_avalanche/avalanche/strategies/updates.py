"""The optimiser's side of an experience: its parameters, its count of steps and its schedule."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from crwn_avalanche._utils.torch_internals import skip_gpu_probe
from crwn_avalanche.models.recipe import Recipe


class Updates:
    """Counts the steps of the experience in training, and applies the recipe's schedule to each.

    Args:
        parameters: Those that train.
        first_task: Whether the recipe's rate and budget for the first task apply.

    Attributes:
        step: The steps taken, with those of the earlier pieces of an online stream.
        total: The steps over which the schedule runs.
        changing: The tensors that a further piece must copy, to undo its training if it fails.
    """

    def __init__(self, parameters: Sequence[nn.Parameter] = (), first_task: bool = False) -> None:
        self.parameters, self.first_task = list(parameters), first_task
        self.step = self.total = 0
        self.changing: list[Tensor] | None = None
        self._peak_rates: list[float] = []

    def reset(self, optimizer: Optimizer, head: Sequence[nn.Parameter]) -> None:
        """Start the optimiser afresh on these parameters. It stays the same object, which a scheduler may hold."""
        groups = optimizer.param_groups
        home = {parameter: i for i, group in enumerate(groups) for parameter in group["params"]}
        home |= {parameter: i for i, group in enumerate(groups) if group.get("is_head") for parameter in head}
        for i, group in enumerate(groups):
            group["params"] = [parameter for parameter in self.parameters if home.get(parameter, 0) == i]
            group.pop("param_names", None)
        optimizer.state.clear()
        optimizer.zero_grad()
        skip_gpu_probe(optimizer)

    def scale_rates(self, optimizer: Optimizer, recipe: Recipe) -> None:
        """Apply the schedule for one update alone, so that a user's scheduler still owns the rates."""
        if (factor := recipe.lr_factor(self.step, self.total, self.first_task)) != 1:
            self._peak_rates = [group["lr"] for group in optimizer.param_groups]
            for group in optimizer.param_groups:
                group["lr"] = group["lr"] * factor

    def restore_rates(self, optimizer: Optimizer) -> None:
        for group, rate in zip(optimizer.param_groups, self._peak_rates, strict=False):
            group["lr"] = rate
        self._peak_rates = []

    def count_step(self, optimizer: Optimizer) -> None:
        self.restore_rates(optimizer)
        self.step += 1
