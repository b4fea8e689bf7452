"""A callback that logs the same curves over tasks as ``TaskMetrics`` does for a strategy."""

import math
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from crwn_avalanche.avalanche.benchmarks.loading import task_labels_in
from crwn_avalanche.lit.loader import Shard
from crwn_avalanche.lit.scoring import EpochScores
from crwn_avalanche.models.guard import Guard
from crwn_avalanche.models.phases import evaluating
from crwn_avalanche.training.accuracy import AccuracyMatrix, mean_of_all


class Curves(Callback):
    """Tests the experiences learned so far at the end of a ``fit``, and logs with their number as the step.

    It does not call ``Trainer.test``, which would wipe the ``Trainer``'s metrics and run the user's hooks.
    """

    def __init__(self) -> None:
        self._loss: Any = 0.0
        self._examples = 0

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        self._loss, self._examples = 0.0, 0

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        if outputs and not module.rests:
            size = batch.total if isinstance(batch, Shard) else len(batch[1])
            self._loss = self._loss + outputs["loss"] * (size * trainer.accumulate_grad_batches)
            self._examples += size

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        """Test and log here, since Lightning skips ``on_train_end`` if a checkpoint leaves nothing to train."""
        data = module._stream
        one_each = len(getattr(data.benchmark, "test_stream", ())) == len(data.benchmark.train_stream)
        if not (trainer.loggers and trainer.limit_test_batches and one_each):
            return
        home = module.device
        accuracies, sizes, losses = _test(trainer, module.to(trainer.strategy.root_device))
        module.to(home)
        module._rows[data.position] = accuracies
        values = {f"accuracy/task_{position:03}": accuracy for position, accuracy in accuracies.items()}
        learned = list(accuracies)  # with `start`, not every position so far
        rows = {step: module._rows.get(position, {}) for step, position in enumerate(learned, 1)}
        curves = AccuracyMatrix(learned, rows, sizes).curves() | {"loss/eval": mean_of_all(losses)}
        values |= {tag: value for tag, value in curves.items() if value is not None}
        if self._examples:
            values["loss/train"] = float(trainer.strategy.reduce(self._loss)) / self._examples
        for logger in trainer.loggers:
            logger.log_metrics(values, data.position + 1)
            if isinstance(logger, TensorBoardLogger) and data.position == data._last:
                figure = _matrix_figure(module._rows, data.position + 1)
                logger.experiment.add_figure("accuracy/matrix", figure, data.position + 1, close=False)


def _test(trainer: Trainer, module: Any) -> tuple[dict[int, float], dict[int, int], list[float]]:
    """Return the accuracy and the number of examples at each position that was learned, and the losses."""
    data, model, guard = module._stream, module.model, Guard()
    scores = EpochScores()  # by position, which unlike a label is never shared
    for position, loader in enumerate(data.test_dataloader()):
        if not all(map(model.has_task, task_labels_in(data.benchmark.train_stream[position]))):
            continue
        with evaluating(model), model.storing(), trainer.precision_plugin.forward_context():
            for batch in loader:
                batch = trainer.strategy.batch_to_device(batch)
                logits, targets = module.predict_step(batch, 0), guard.labels(batch[1], model.num_classes)
                if len(logits):
                    scores.add(position, logits, targets, module.recipe.criterion(logits, targets))
        guard.settle()
    accuracies, sizes, losses = {}, {}, []
    for position, sums in scores.gathered(trainer).items():
        loss, right, count = sums.tolist()
        accuracies[position], sizes[position] = right / count, round(count)
        losses.append(loss / count)
    return accuracies, sizes, losses


def _matrix_figure(rows: dict[int, dict[int, float]], size: int) -> Figure:
    values = [[100 * rows.get(row, {}).get(task, math.nan) for task in range(size)] for row in range(size)]
    figure = Figure(figsize=(4.6, 4), layout="constrained")
    axes = figure.add_subplot(title="Accuracy (%)", xlabel="tested on", ylabel="after learning")
    figure.colorbar(axes.imshow(values, vmin=0, vmax=100, interpolation="nearest"))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure
