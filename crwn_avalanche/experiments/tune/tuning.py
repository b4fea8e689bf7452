"""Running one config's search, and writing its best config."""

import dataclasses
import functools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal

from crwn_avalanche._utils.errors import CRWNError, differences
from crwn_avalanche._utils.text import counted, percent
from crwn_avalanche.experiments.config.config import Config, config_text, with_values
from crwn_avalanche.experiments.config.sections import complete, default_keys
from crwn_avalanche.experiments.config.space import Range, plain_space
from crwn_avalanche.experiments.jobs.pool import Job, Pool
from crwn_avalanche.experiments.run.experiment import OtherExperiment
from crwn_avalanche.experiments.run.folder import check_free, locked
from crwn_avalanche.experiments.run.outputs import own_outputs, write_outputs
from crwn_avalanche.experiments.terminal import print_table, say
from crwn_avalanche.experiments.tune import sampling
from crwn_avalanche.experiments.tune import search as stored
from crwn_avalanche.experiments.tune.figure import trials_figure
from crwn_avalanche.experiments.tune.search import Search, Trial
from crwn_avalanche.experiments.tune.spaces import space_of
from crwn_avalanche.experiments.tune.trial import Plan, for_trials, plan, run_trial
from crwn_avalanche.report import style

TRIALS = 20
_OUTPUTS = ("best.yaml", "trials.csv", "trials.md", "trials.png")
_EDGE = 0.05  # of a range: a best value so near its end may have better ones beyond


@dataclasses.dataclass(kw_only=True)
class Tuning:
    """Hands out a search's jobs, and keeps its folder up to date. The caller holds the folder's lock.

    Attributes:
        trials: How many in all. By default what the folder's search was asked for, or ``TRIALS``.
        tasks: Trials learn only so many of the first tasks.
        held: Keys that keep the config's value, although the space has them.
        restart: When to replace the folder's search. ``if other`` replaces only one that cannot be continued.
        order: Its place among several searches.
        error: Why the search could not begin.
    """

    config: Config
    folder: Path
    trials: int | None = None
    tasks: int | None = None
    prune: bool = True
    held: Collection[str] = ()
    restart: Literal["never", "if other", "always"] = "never"
    order: int = 0
    error: CRWNError | None = None

    def first_jobs(self) -> list[Job]:
        """Check the folder, and return the job that plans the search. The trials follow from it."""
        before = stored.read_search(self.folder)
        if before is None:
            check_free(self.folder)
        own_outputs(self.folder, _OUTPUTS)
        self._given, self._before = self.config, None if self.restart == "always" else before
        return self._planning()

    def finish(self) -> Trial:
        """Write the plot and return the best trial, once all jobs are done."""
        if self.error:
            raise self.error
        write_outputs(self.folder, {"trials.png": style.render(trials_figure(self.search), "png")})
        if (best := self.search.best) is None:
            raise CRWNError(
                f"every trial of {self.config.name} failed. The first: {self.search.trials[0].error}"
            )
        say(
            f"{self.config.name}: the best of {counted(len(self.search.finished), 'trial')} has "
            f"{stored.settings(best.values)}, and {percent(best.accuracy)}% on {self._plan.data}."
        )
        for key, values in self.search.space.items():
            value = best.values[key]
            if not (isinstance(values, Range) and values.log and value in values):
                continue
            if not _EDGE < values.share_of(value) < 1 - _EDGE:
                say(
                    f"{key} is near an end of its range, {values.low:g} to {values.high:g}: a wider one may do better."
                )
        return best

    def _planning(self) -> list[Job]:
        try:
            if self._before:
                self.config = _as_begun(self.config, self._before)
            self._base = for_trials(self.config, self.tasks)
        except CRWNError as error:
            self.error = error
            return []
        work = functools.partial(plan, self._base, self.held)
        return [Job(config=self._base, order=(self.order, -1), work=work, done=self._begin, trains=False)]

    def _begin(self, planned: Plan | CRWNError) -> Iterator[Job]:
        if isinstance(planned, CRWNError) or not planned.space:
            nothing = (
                f"{self.config.name} has no setting to tune by default: name some under the key `search`"
            )
            self.error = planned if isinstance(planned, CRWNError) else CRWNError(nothing)
            return
        if self._before and (changed := self._changes(self._before, planned)):
            if self.restart == "never":
                raise OtherExperiment(
                    f"{self.folder} holds another search: {'; '.join(changed)}. Choose another --out, or "
                    "replace it with --overwrite."
                )
            self.config, self._before = self._given, None
            yield from self._planning()
            return
        self._plan, self.search = planned, self._opened(planned)
        for trial in self.search.trials[: self.search.wanted]:
            if trial.state == "failed":  # its cause may be gone
                trial.state, trial.error = "waiting", None
        self._started: set[int] = set()
        self._write()
        done = f", {len(self.search.finished)} of them done already" if self.search.finished else ""
        say(
            f"{self.config.name}: {counted(self.search.wanted, 'trial')} of {', '.join(self.search.space)}{done}"
        )
        yield from self._next_jobs()

    def _changes(self, before: Search, planned: Plan) -> list[str]:
        """Return a phrase for each difference that keeps this search from continuing the stored one."""
        old = default_keys(complete(self._base)) | before.kept_defaults | before.experiment
        changed = differences({k: v for k, v in old.items() if k in planned.experiment}, planned.experiment)
        if self.config.search or before.space.keys() != planned.space.keys():  # a default may have moved
            changed += differences(plain_space(before.space), plain_space(planned.space), "search")
        edited = [name for name, digest in before.code.items() if planned.code.get(name, digest) != digest]
        return changed + [f"the code of {name} has been edited" for name in edited]

    def _opened(self, planned: Plan) -> Search:
        """Return the search to continue, or else remove the outputs of any other and return a new one."""
        name, code = self.config.name, planned.code
        if before := self._before:
            return dataclasses.replace(before, name=name, code=code, wanted=self.trials or before.wanted)
        for output in own_outputs(self.folder).keys() & _OUTPUTS:
            (self.folder / output).unlink()
        wanted = self.trials or TRIALS
        return Search(name=name, experiment=planned.experiment, code=code, space=planned.space, wanted=wanted)

    def _next_jobs(self) -> Iterator[Job]:
        trials = self.search.trials
        for number in range(self.search.wanted):
            if number in self._started or (number < len(trials) and trials[number].state != "waiting"):
                continue
            known = trials[: sampling.known_to(number)]
            if any(trial.state == "waiting" for trial in known):
                return
            if number == len(trials):
                if (values := self._propose()) is None:
                    return
                trials.append(Trial(number=number, values=values))
            self._started.add(number)
            config = with_values(self._base, trials[number].values)
            bars = sampling.pruning_bars(known) if self.prune else {}
            work = functools.partial(run_trial, config, bars, self.search.measure, self.search.code)
            done = functools.partial(self._record, number)
            yield Job(config=config, order=(self.order, number), work=work, done=done)

    def _propose(self) -> dict[str, Any] | None:
        """Return the next trial's values. The config's own go first, unless the user's space leaves them out."""
        space, own = self.search.space, self._plan.own
        if not self.search.trials and (not self.config.search or all(own[k] in space[k] for k in space)):
            return own
        return sampling.propose(space, self.search.trials, self.config.seed)

    def _record(self, number: int, outcome: dict[str, Any] | CRWNError) -> Iterator[Job]:
        fields = {"state": "failed", "error": str(outcome)} if isinstance(outcome, CRWNError) else outcome
        self.search.trials[number] = trial = dataclasses.replace(self.search.trials[number], **fields)
        self._write()
        result = trial.outcome if trial.accuracy is None else f"{percent(trial.accuracy)}%"
        say(f"{self.config.name}, trial {number}, {stored.settings(trial.values)}: {result}")
        yield from self._next_jobs()

    def _write(self) -> None:
        stored.write_search(self.folder, self.search)
        files = stored.trial_tables(self.search)
        if best := self.search.best:
            text = config_text(complete(tuned(self.config, best.values)), self.folder)
            note = f"# Trial {best.number}, with {percent(best.accuracy)}% on validation data.\n"
            files["best.yaml"] = (note + text).encode(errors="backslashreplace")
        write_outputs(self.folder, files)


def _as_begun(config: Config, search: Search) -> Config:
    """Give the config the defaults that the search began with, where it does not set those keys."""
    keys = complete(config).flat().keys() - config.flat().keys()
    return with_values(config, {key: value for key, value in search.kept_defaults.items() if key in keys})


def tuned(config: Config, values: dict[str, Any]) -> Config:
    """Return the config with these values, under a name of its own, so that both can stand in one table."""
    changes: dict[str, Any] = {"search": {}, "published": None, "published_deviation": None}
    return dataclasses.replace(with_values(config, values), name=f"{config.name}-tuned", **changes)


def tune(tuning: Tuning, pool: Pool) -> None:
    """Carry out one search, and show its trials."""
    space_of(tuning.config, complete(tuning.config), ())  # a misspelt key must leave no folder behind
    with locked(tuning.folder):
        pool.run(tuning.first_jobs(), tuning.trials or TRIALS)
        if not tuning.error:
            print_table(*stored.trial_cells(tuning.search), texts=2)
        tuning.finish()
    say(f"Trials: {tuning.folder / 'trials'}.csv, .md and .png")
