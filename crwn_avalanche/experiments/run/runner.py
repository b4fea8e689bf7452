"""Carrying out one run: learning the stream, evaluating, and keeping the folder up to date."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.avalanche.strategies.hardware import gather, on_rank_zero, stop_other_ranks
from crwn_avalanche.data.tasks import classes_of
from crwn_avalanche.experiments.config.config import write_config
from crwn_avalanche.experiments.pages.page import write_page
from crwn_avalanche.experiments.run import build, online
from crwn_avalanche.experiments.run.confusion import ConfusionCounter
from crwn_avalanche.experiments.run.events import EventLog
from crwn_avalanche.experiments.run.experiment import Experiment
from crwn_avalanche.experiments.run.folder import check_free, clear, holds_run, locked
from crwn_avalanche.experiments.run.measures import RunRecord, results_of
from crwn_avalanche.experiments.run.outputs import own_outputs
from crwn_avalanche.experiments.run.results import append_row, write_results
from crwn_avalanche.experiments.run.scores import Scores
from crwn_avalanche.experiments.terminal import progress_bar, say
from crwn_avalanche.report.plugin import GeometryPlugin
from crwn_avalanche.storage.checkpoint import Checkpoint

# Checkpoints and results grow with the stream, so beyond so many tasks a run waits between two saves, for so
# many times as long as the last one took.
_SHORT_STREAM, _PATIENCE = 100, 20


class Run(Experiment):
    """An experiment that can be carried out in a folder."""

    def execute(
        self, folder: Path, *, resume: bool = False, overwrite: bool = False
    ) -> dict[str, Any] | None:
        """Learn the stream, or the rest of it. Returns the results on rank 0, and None on other ranks."""
        self.folder, backbone = folder, self.model.backbone
        self.progress = RunRecord(code=self.code, network={} if backbone is None else backbone.provenance())
        self.events: EventLog | None = None
        self.figures: GeometryPlugin | None = None
        self.strategy = build.build_strategy(self.config, self.model)
        (self.metrics,) = self.strategy.evaluator.metrics
        fabric = self.strategy.fabric
        if self.config.online:
            online.prepare_online(self.strategy, self.benchmark, self.config.scenario)
        with contextlib.ExitStack() as self._cleanup:
            try:
                if on_rank_zero(fabric, lambda: self._claim(resume, overwrite)):
                    self._resume()
                on_rank_zero(fabric, self._open)
                self._learn()
            except BaseException:
                stop_other_ranks(fabric)
                raise
            return self._finish(self.events) if self.events else None

    def _claim(self, resume: bool, overwrite: bool) -> bool:
        """Lock and check the folder. Returns whether there is a checkpoint to go on from."""
        self._cleanup.enter_context(locked(self.folder))
        check_free(self.folder, or_run=resume or overwrite)
        if self.config.report:
            own_outputs(self.folder, ["report.html"])
        if overwrite:
            clear(self.folder)
        elif holds_run(self.folder):
            self.check_config(self.folder)
        has_results = (self.folder / "results.json").exists()  # then a missing checkpoint is damage
        return has_results or Checkpoint(self.folder).exists()

    def _resume(self) -> None:
        self.strategy.resume(self.folder)
        self.progress = RunRecord(**self.strategy.checkpoint_extra)
        self.check_code(self.progress.code, self.folder)
        self.progress.code = self.code
        self.metrics.sizes = dict(enumerate(self.test_sizes))  # also of tasks that it has not evaluated yet
        self.check_data(self.progress.fingerprint, self.progress.task_names, self.folder)
        if self.joint and self.metrics.learned < self.tasks:
            raise CRWNError("a jointly trained run cannot be extended: start a new one with all the tasks")

    def _open(self) -> None:
        write_config(self.config, self.folder)
        self.events = EventLog(self.folder, self.progress.event_sizes)
        self._cleanup.callback(self.events.writer.close)
        self.strategy.evaluator.loggers.append(self.events)
        if self.config.report:
            self.figures = GeometryPlugin(self.events.writer)
            self.strategy.plugins.append(self.figures)
        if self.config.data.get("sample"):
            whole = "crwn run local-10d" if self.config.name == "sample" else "--data.sample false"
            say(
                "This is a sample of MNIST (6,000 training and 1,000 test digits), so accuracy is lower than "
                f"on all of it. For that: {whole}"
            )

    @property
    def joint(self) -> bool:
        return bool(getattr(self.strategy, "joint", False))

    def _to_evaluate(self, learned: int) -> range:
        if self.config.evaluate == "all" or learned == self.tasks:
            return range(self.tasks)
        if self.config.evaluate == "final":
            return range(0)
        return range(0 if self.config.evaluate == "seen" else max(learned - 1, 0), learned)

    def _learn(self) -> None:
        done, self._next_save = self.metrics.learned, 0.0
        if self.progress.examples:  # the latest task may be under way
            done -= self.progress.examples < sum(map(len, self.benchmark.data.train[:done]))
        self._scores = Scores(self.strategy, self.metrics, self.benchmark.streams[self.config.split])
        if not self.metrics.learned:
            self._evaluate()  # the untrained model, which forward transfer is measured against
        stops = [n for n in range(done + 1, self.tasks + 1) if n == self.tasks or not self.joint]
        bar = progress_bar(self.config.name, self.tasks, done) if self.events else contextlib.nullcontext()
        with bar as update:
            for learned in stops:
                if self.config.online:
                    self._learn_online(learned - 1)
                else:
                    with self._timed("train_seconds"):
                        self.strategy.train(self.benchmark.train_stream[learned - 1])
                faults = self._evaluate()
                self._store(learned)
                if faults:
                    raise CRWNError(
                        f"{'; '.join(faults[:3])}, with the same weights: the test data has changed during the run, or "
                        "this device does not repeat its results. The scores that had been used again are now marked "
                        "as not measured. To finish the run without them, continue it with --resume."
                    )
                if update:
                    update(
                        learned, self._seconds_left(), self.metrics.accuracy.get(learned, {}).get(learned - 1)
                    )
        if not stops and len(self.metrics.accuracy.get(done, ())) < self.tasks:
            self._evaluate()  # the run is ended earlier than it was meant to, so it lacks its final pass
        gather(self.strategy.fabric, None)

    def _learn_online(self, position: int) -> None:
        """Learn what is left of a task batch by batch, with a point of the curve every so many examples."""
        config, progress, data = self.config, self.progress, self.benchmark.data
        before, end, total = (
            sum(map(len, data.train[:count])) for count in (position, position + 1, self.tasks)
        )
        size, tested = config.recipe["batch_size"], classes_of(getattr(data, config.split))
        for piece in online.batches_of_task(
            self.benchmark, position, size, config.seed, before, progress.examples - before
        ):
            marks = progress.examples // config.evaluate_every
            progress.examples += len(piece.dataset)
            progress.classes = sorted({*progress.classes, *map(int, piece.dataset.targets)})
            is_due = progress.examples // config.evaluate_every > marks or progress.examples == total
            with self._timed("train_seconds"):
                self.strategy.train(piece)
                if is_due or progress.examples == end:
                    self.model.catch_up()
            if not is_due:
                continue
            seen = set(progress.classes)
            tests = [
                self.benchmark.streams[config.split][task] for task, own in enumerate(tested) if own & seen
            ]
            with self._timed("eval_seconds"):
                accuracy = online.accuracy_on(self.strategy, tests, seen)
            if accuracy is not None:
                progress.curve.append([progress.examples, accuracy])
                if self.events:
                    self.events.writer.add_values({"accuracy/anytime": accuracy}, progress.examples)
            if progress.examples < end:
                self._store(position + 1, midway=True)

    def _store(self, learned: int, midway: bool = False) -> None:
        """Bring the folder up to date. On a long stream that is mostly one more row of ``accuracy.csv``."""
        progress, start = self.progress, time.perf_counter()
        always = not midway and (self.tasks <= _SHORT_STREAM or learned == self.tasks)
        if always or on_rank_zero(self.strategy.fabric, lambda: start >= self._next_save):
            progress.task_names = self.benchmark.task_names[:learned]
            progress.fingerprint = self.benchmark.data.fingerprints[learned - 1]
            progress.event_sizes = self.events.sizes() if self.events else {}
            self.strategy.checkpoint_extra = vars(progress)
            self.strategy.save(self.folder)
            if self.events:
                write_results(self.folder, results_of(self, self.strategy, progress, complete=False))
            self._next_save = start + (1 + _PATIENCE) * (time.perf_counter() - start)
        elif self.events and not midway:
            scores = self.metrics.accuracy.get(learned, {})
            append_row(
                self.folder, self.benchmark.task_names[learned - 1], map(scores.get, range(self.tasks))
            )

    @contextlib.contextmanager
    def _timed(self, key: str) -> Iterator[None]:
        """Count the time under ``key``, except what goes into drawing figures and what the backbone takes."""

        def clocks() -> list[float]:
            return [
                time.perf_counter(),
                *(getattr(p, "seconds", 0) for p in (self.figures, self.model.backbone)),
            ]

        start = clocks()
        yield
        whole, drawing, encoding = (now - then for now, then in zip(clocks(), start, strict=True))
        vars(self.progress)[key] += whole - drawing - encoding
        self.progress.encode_seconds += encoding

    def _evaluate(self) -> list[str]:
        """Evaluate what is due. Returns a phrase for each reused score that the last evaluation contradicts."""
        learned, progress = self.metrics.learned, self.progress
        progress.confusion = None
        if not (tasks := self._to_evaluate(learned)):
            return []
        with self._timed("eval_seconds"):
            if learned < self.tasks:
                progress.evaluations += self._scores.evaluate(
                    tasks, remember=self.config.evaluate != "current"
                )
                return []
            progress.evaluations += len(tasks)
            if self.model.catalog.effective_scenario != "class":
                return self._scores.evaluate_afresh(tasks)
            self.strategy.plugins.append(confusion := ConfusionCounter())
            faults = self._scores.evaluate_afresh(tasks)
            self.strategy.plugins.remove(confusion)
            progress.confusion = confusion.result(self.model.catalog.class_names(None))
            return faults

    def _seconds_left(self) -> float:
        progress, learned, tasks = self.progress, self.metrics.learned, self.tasks
        if not (left := tasks - learned):
            return 0
        # The number of evaluations after a task rises evenly, if at all, until the last has them all.
        each = (len(self._to_evaluate(learned + 1)) + len(self._to_evaluate(tasks - 1))) / 2
        evaluations = (left - 1) * (1 if self._scores.reusing else each) + tasks
        training = (progress.train_seconds + progress.encode_seconds) * left / learned
        return training + progress.eval_seconds * evaluations / max(progress.evaluations, 1)

    def _finish(self, events: EventLog) -> dict[str, Any]:
        results = results_of(self, self.strategy, self.progress, complete=True)
        events.log_summary(self.config, results)
        events.writer.close()
        write_results(self.folder, results)
        if self.config.report:
            write_page(self.folder, self.model, self.benchmark.data)
        return results
