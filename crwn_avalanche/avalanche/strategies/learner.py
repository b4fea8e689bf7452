"""One experience or piece from start to end: which tasks it trains, and what is undone if it fails."""

import contextlib
from typing import Any

import torch

from crwn_avalanche._utils.seeding import seeded
from crwn_avalanche.avalanche.benchmarks.cataloguing import describe_data
from crwn_avalanche.avalanche.benchmarks.loading import (
    check_not_empty,
    extend_router,
    fit_router,
    labels_to_learn,
    task_labels_in,
)
from crwn_avalanche.avalanche.benchmarks.scenario import settle_scenario
from crwn_avalanche.avalanche.benchmarks.stream import Experience
from crwn_avalanche.avalanche.datasets import batches_of
from crwn_avalanche.avalanche.plugins import (
    evaluate_at_end,
    is_observer,
    name_learned,
    watch_current_task,
)
from crwn_avalanche.avalanche.saved_datasets import draws_at_random
from crwn_avalanche.avalanche.strategies.loop import ExperienceLoop
from crwn_avalanche.avalanche.strategies.online import OnlineTask
from crwn_avalanche.avalanche.strategies.shortcuts import is_plain
from crwn_avalanche.avalanche.streams import Piece, cut_from, is_piece, piece_of, whole_of
from crwn_avalanche.data.batches import order_seed
from crwn_avalanche.models.guard import Guard
from crwn_avalanche.training.features import cached_origin
from crwn_avalanche.training.snapshot import Snapshot, changing_tensors


class Learner(ExperienceLoop):
    """``ContinualStrategy`` builds it and takes it through a stream."""

    seed: int
    extend_tasks: bool
    _asked_scenario: str | None

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._visits: dict[str, int] = {}
        self._unfinished: dict[str, OnlineTask] = {}  # experiences of which pieces are still to come
        self._changing: list[torch.Tensor] | None = None
        self._renumbered: Any = None  # the experience of the piece in training, if ``aligned`` changed it
        self._labels, self._order_seed = [], 0
        self._assigned = self._is_ahead = False

    def _learn(self, experience: Any, **kwargs: Any) -> None:
        """One experience or piece, from start to end. If that fails, the model is left as it was."""
        piece, snapshot = piece_of(experience), Snapshot(self.model)
        visits, unfinished = dict(self._visits), dict(self._unfinished)
        if piece is not None and piece.key in unfinished:
            unfinished[piece.key] = unfinished[piece.key].copy()
        try:
            self._enter(experience, piece)
            with self.model.tasks.showing(self._labels if self._leaves_others_alone() else None):
                self._learn_entered(piece, snapshot, **kwargs)
        except BaseException:
            self._restore_rates()
            self._direct = None
            self._visits, self._unfinished, self._online, self._guard = visits, unfinished, None, Guard()
            snapshot.restore()
            raise

    def _leaves_others_alone(self) -> bool:
        """Whether the other tasks take no part in this experience, so that nothing need visit them."""
        ours = isinstance(self.experience, Experience) and not self._unfinished
        return ours and not self.model.can_have_heads and is_plain(self)

    def _learn_entered(self, piece: Piece | None, snapshot: Snapshot, **kwargs: Any) -> None:
        if not self._goes_on:
            self.model.train()
        experience, online = self.experience, self._online
        if self._changing is None or not self._goes_on:
            self._changing = changing_tensors(self.model, self._labels)
        snapshot.keep(self._changing)
        if not self._goes_on:
            self._changing = None  # the task is about to get tensors that the list lacks
        if self.model.router is not None and online is None:
            with self.model.storing(), seeded(self._order_seed, self.device):
                fit_router(self.model, experience, self._labels)  # first, for evaluation during training
        with self._storing(experience), seeded(self._order_seed, self.device):
            self._before_training_exp(**kwargs)
            if piece is not None and piece.positions:
                name_learned(self.evaluator, piece.positions[-1])
            self._train_exp(experience, **kwargs)
            if online is not None:
                self._leave_piece(online)
            self._after_training_exp(**kwargs)

    def _enter(self, experience: Any, piece: Piece | None = None) -> None:
        check_not_empty(experience)
        if piece is not None:
            self._enter_piece(experience, piece)
            return
        self._online, self._goes_on = None, False
        self.experience = self._meet(experience)
        self._order_seed = self._count_visit()

    def _enter_piece(self, experience: Any, piece: Piece) -> None:
        online, labels = None if piece.first else self._unfinished.get(piece.key), self._labels
        follows = online is not None and online is self._online
        if not follows or piece.whole is None:
            whole = experience if piece.whole is None else piece.whole
            described = self._meet(whole, online.labels if online else ())
            self._renumbered = None if described is whole else described
        self._goes_on = follows and labels == self._labels
        if not self._goes_on:
            self.model.zero_grad()  # an unfinished experience has left its last gradients
        self._online = self._unfinished[piece.key] = online or OnlineTask(self._count_visit())
        self._order_seed = self._online.enter(piece, self._labels)
        self.experience = experience if self._renumbered is None else cut_from(self._renumbered, experience)

    def _leave_piece(self, online: OnlineTask) -> None:
        online.steps = self._step
        if self.model.router is not None:
            assigned = self._labels[0] if self._assigned else None
            extend_router(self.model, self.experience, assigned, online.densities)
            evaluate_at_end(self, changed=True)
        if online.ends:
            del self._unfinished[online.piece.key]

    def _after_training_exp(self, **kwargs: Any) -> None:
        """Observers hear of an experience once, after its last piece."""
        online, experience = self._online, self.experience
        for plugin in self.plugins:
            of_whole = online is not None and is_observer(plugin)
            if hasattr(plugin, "after_training_exp") and not (of_whole and online and not online.ends):
                self.experience = whole_of(experience) if of_whole else experience
                with self.model.tasks.showing(None):
                    plugin.after_training_exp(self, **kwargs)
        self.experience = experience

    def _meet(self, experience: Any, begun: Any = ()) -> Any:
        """Decide which tasks an experience trains, and return it ``aligned``."""
        self._labels = self._labels_of(experience)
        self._assigned = self._labels != task_labels_in(experience)
        extended = self.extend_tasks or hasattr(experience, "positions") or begun
        return describe_data(self.model, experience, label=self._labels[0], extended=extended)

    def _count_visit(self) -> int:
        """Returns the seed of this visit to the tasks in training."""
        visit = self._visits.get(str(self._labels), 0)
        self._visits[str(self._labels)] = visit + 1
        return order_seed(self.seed, self._labels, visit)

    def _labels_of(self, experience: Any) -> list[int]:
        self._settle(experience)
        return labels_to_learn(self.model, experience)

    def _settle(self, experience: Any) -> None:
        settle_scenario(self.model, experience, self._asked_scenario, self._infers_tasks())

    def _storing(self, experience: Any) -> contextlib.AbstractContextManager:
        """A backbone's features go to the store, unless random transforms make every image a new one."""
        if self.model.backbone is None or draws_at_random(experience.dataset):
            return contextlib.nullcontext()
        # Now, with a progress bar and on all cores, since a plugin's loader will ask for a few at a time.
        first = next(iter(batches_of(experience.dataset, 1, device=self.device, lazy=True)))
        if cached_origin(self.model, first) is not None:
            self._features.encode(self.model, first)
        return self.model.storing()

    def _before_eval_exp(self, **kwargs: Any) -> None:
        check_not_empty(self.experience)
        self._settle(whole := whole_of(self.experience))
        if (described := describe_data(self.model, whole, learning=False)) is not whole:
            self.experience = cut_from(described, self.experience) if is_piece(self.experience) else described
        super()._before_eval_exp(**kwargs)

    def _before_training_epoch(self, **kwargs: Any) -> None:
        watch_current_task(self, self._labels)
        super()._before_training_epoch(**kwargs)

    def _before_training_iteration(self, **kwargs: Any) -> None:
        if self.eval_every > 0:
            watch_current_task(self, self._labels)
        super()._before_training_iteration(**kwargs)
