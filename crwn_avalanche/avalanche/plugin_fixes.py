"""Fixed versions of those of Avalanche's plugins that would give a wrong result, fail, or not resume.

Each class has the name of the one that it fixes, because checkpoints know plugins by name.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from avalanche.training import plugins
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor

from crwn_avalanche.avalanche.datasets import GroupSampler
from crwn_avalanche.avalanche.internals import distillation_loss, loss_function
from crwn_avalanche.models.base import ContinualModel


class SynapticIntelligencePlugin(plugins.SynapticIntelligencePlugin):
    """Copies the weights, of which Avalanche's keeps mere views on a CPU.

    There, every step seems to have moved nothing, no weight becomes important, and the method equals Naive.
    """

    def before_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        super().before_training_exp(strategy, **kwargs)
        for anchor in self.ewc_data[0].values():
            anchor.data = anchor.data.clone()
        # Avalanche would search the model's modules for these three times a step.
        self._watched = dict(self.allowed_parameters(strategy.model, self.excluded_parameters))

    def before_training_iteration(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        for name, parameter in self._watched.items():
            self.syn_data["old_theta"][name].data = parameter.detach().to("cpu", copy=True).flatten()

    def after_training_iteration(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        for name, parameter in self._watched.items():
            if parameter.grad is not None:  # another task's head has none
                moved = parameter.detach().cpu().flatten() - self.syn_data["old_theta"][name].data
                self.syn_data["trajectory"][name].data.addcmul_(parameter.grad.cpu().flatten(), moved)

    def after_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        super().after_training_exp(strategy, **kwargs)
        del self._watched


class LwFPlugin(plugins.LwFPlugin):
    """Distils every earlier task. Avalanche's distils only task 0, unless the model is of one of its classes."""

    def before_backward(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        lwf, x = self.lwf, strategy.mb_x
        if lwf.prev_model is None:
            return
        by_task = lwf.prev_classes_by_task
        if not strategy.model.takes_task_labels:
            by_task = {None: set().union(*by_task.values())}
        alpha = lwf.alpha[lwf.expcount] if isinstance(lwf.alpha, list | tuple) else lwf.alpha
        features = strategy.model.encode(x)
        for label, classes in by_task.items():
            with torch.no_grad():
                before = lwf.prev_model.classify(features, label)
            now = strategy.mb_output if label is None else strategy.model.classify(features, label)
            strategy.loss += alpha * distillation_loss(lwf, now, before, sorted(classes))


class AGEMPlugin(plugins.AGEMPlugin):
    """Draws each step's sample in one batch, and can be saved, which Avalanche's endless loader cannot."""

    def state_dict(self) -> dict[str, Any]:
        return {"buffers": self.buffers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.buffers = state["buffers"]

    def before_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self._sampler = GroupSampler(self.buffers) if self.buffers else None

    def sample_from_memory(self) -> list[Tensor]:
        assert self._sampler is not None
        return self._sampler.draw(max(self.sample_size // len(self.buffers), 1))

    def update_memory(self, dataset: Any, **kwargs: Any) -> None:
        self.buffers.append(
            dataset.subset(torch.randperm(len(dataset))[: self.patterns_per_experience].tolist())
        )


class MIRPlugin(plugins.MIRPlugin):
    """Allows frozen parameters, and can be saved.

    Avalanche's also leaves the last batch's classes out of the buffer, which empties it where tasks share classes.
    """

    def state_dict(self) -> dict[str, Any]:
        return {"storage_policy": self.storage_policy}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.storage_policy = state["storage_policy"]

    def before_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        buffer = self.storage_policy.buffer
        self._sampler = GroupSampler([buffer]) if len(buffer) else None

    def before_backward(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        """Replay those of a random sample whose loss the coming step would raise most."""
        if self._sampler is None:
            return
        x, y, labels = (column.to(strategy.device) for column in self._sampler.draw(self.subsample))
        model, rate = strategy.model, strategy.optimizer.param_groups[0]["lr"]
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        slopes = torch.autograd.grad(
            strategy.loss, [*trained.values()], retain_graph=True, materialize_grads=True
        )
        with torch.no_grad():
            ahead = {name: p - rate * slope for (name, p), slope in zip(trained.items(), slopes, strict=True)}
            now, then = (
                F.cross_entropy(_logits(model, x, labels, w), y, reduction="none") for w in ({}, ahead)
            )
        rows = (then - now).topk(min(self.batch_size_mem, len(y))).indices
        strategy.loss += loss_function(strategy)(_logits(model, x[rows], labels[rows]), y[rows])

    def after_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        self.storage_policy.post_adapt(strategy, strategy.experience)


class RWalkPlugin(plugins.RWalkPlugin):
    """Skips our models' empty ``placeholder``, whose largest entry Avalanche's would ask for."""

    def after_training_exp(self, strategy: SupervisedTemplate, *args: Any, **kwargs: Any) -> None:
        for by_name in (self.checkpoint_scores, self.iter_importance):
            by_name.pop("placeholder", None)
        super().after_training_exp(strategy, *args, **kwargs)


class LRSchedulerPlugin(plugins.LRSchedulerPlugin):
    """Runs one schedule over the pieces of an online stream. Avalanche's starts again after each."""

    _owes_reset = False

    def before_training_exp(self, strategy: SupervisedTemplate, *args: Any, **kwargs: Any) -> None:
        super().before_training_exp(strategy, *args, **kwargs)
        online = _online(strategy)
        if self._owes_reset and (online is None or online.pieces == 1):  # the last piece never came
            self._owes_reset = False
            super().after_training_exp(strategy, **kwargs)

    def after_training_epoch(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if (online := _online(strategy)) is None or online.ends_epoch:
            super().after_training_epoch(strategy, **kwargs)

    def after_training_exp(self, strategy: SupervisedTemplate, **kwargs: Any) -> None:
        if (online := _online(strategy)) is not None:
            self._owes_reset = not online.ends
        if not self._owes_reset:
            super().after_training_exp(strategy, **kwargs)

    def _check_first_epoch_or_experience(self, strategy: SupervisedTemplate) -> bool:
        if (online := _online(strategy)) is None:
            return super()._check_first_epoch_or_experience(strategy)
        later_experience = strategy.clock.train_exp_counter >= online.pieces
        later_epoch = online.passed >= online.length + online.piece.size * (self.step_granularity == "epoch")
        return not (self.first_exp_only and later_experience) and not (self.first_epoch_only and later_epoch)


def _online(strategy: SupervisedTemplate) -> Any:
    return getattr(strategy, "online_task", None)


_FIXED = {
    cls.__base__: cls
    for cls in (SynapticIntelligencePlugin, LwFPlugin, AGEMPlugin, MIRPlugin, RWalkPlugin, LRSchedulerPlugin)
}


class _SortedSet(set):
    def __iter__(self) -> Any:
        return iter(sorted(super().__iter__()))


def fixed_plugin(plugin: Any) -> Any:
    """Return the plugin, or its fixed version. The two share their attributes, since the user may hold the first."""
    if type(plugin) not in _FIXED:
        return plugin
    fixed = object.__new__(_FIXED[type(plugin)])
    fixed.__dict__ = vars(plugin)
    return fixed


def fix_buffer(part: Any) -> None:
    """Make a replay buffer give out its spare places in sorted order. That of a set differs after resuming."""
    policy = getattr(part, "storage_policy", None)
    if policy is not None and type(getattr(policy, "seen_classes", None)) is set:
        policy.seen_classes = _SortedSet(policy.seen_classes)


def _logits(model: ContinualModel, x: Tensor, labels: Tensor, weights: Mapping[str, Tensor] = {}) -> Tensor:
    """Call the model with ``weights`` in the place of its own, and with task labels if it takes them."""
    return torch.func.functional_call(model, dict(weights), (x, labels if model.takes_task_labels else None))
