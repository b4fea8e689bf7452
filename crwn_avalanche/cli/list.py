"""show the names that a config may use, and the shipped configs"""

import textwrap
from argparse import Namespace

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.registry import registered
from crwn_avalanche.experiments.config.config import shipped_names
from crwn_avalanche.experiments.config.protocol import protocol_names

# A base class, what every run has already, and those that need an optimiser or a generator made in Python.
_NOT_FOR_CONFIGS = (
    *("SupervisedPlugin", "EvaluationPlugin", "LRSchedulerPlugin"),
    *("GenerativeReplayPlugin", "TrainGeneratorAfterExpPlugin"),
)


def execute(args: Namespace) -> None:
    from crwn_avalanche.data.sources.named import NAMES
    from crwn_avalanche.experiments.config.names import choices

    for title, names in {
        "configs": shipped_names(),
        "protocols": protocol_names(),
        "strategies": sorted(name for name, cls in choices("strategy").items() if _can_run(cls)),
        "plugins": sorted(name for name, cls in choices("plugin").items() if _can_join(cls)),
        **{f"{kind}s": registered(kind) for kind in ("model", "encoder", "benchmark")},
        "data sets": NAMES,
        "kinds of sources": registered("source"),
    }.items():
        print(
            f"{title}:\n{textwrap.indent(textwrap.fill(', '.join(names), 100, break_on_hyphens=False), '  ')}"
        )


def _can_run(strategy: type) -> bool:
    from crwn_avalanche.avalanche.strategy_fixes import fixed_bases
    from crwn_avalanche.experiments.config.names import choices

    try:
        fixed_bases(strategy)
    except CRWNError:
        return False
    plugin = choices("plugin").get(f"{strategy.__name__}Plugin")  # most strategies do no more than add one
    return plugin is None or _can_join(plugin)


def _can_join(plugin: type) -> bool:
    """Whether a config can give the plugin to one of our models. The check looks only at the two classes."""
    from crwn_avalanche.avalanche.plugins import check_usable
    from crwn_avalanche.models.baselines.mtl import MLP

    try:
        check_usable(plugin, MLP)
    except CRWNError:
        return False
    return plugin.__name__ not in _NOT_FOR_CONFIGS
