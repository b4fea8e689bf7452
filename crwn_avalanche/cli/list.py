"""show the names that a config may use, and the shipped configs"""

import textwrap
from argparse import Namespace

from crwn_avalanche.records.config import shipped_names
from crwn_avalanche.registry import registered


def execute(args: Namespace) -> None:
    from crwn_avalanche.records.sections import choices

    for title, names in {
        "configs": shipped_names(),
        "strategies": sorted(choices("strategy")),
        "plugins": sorted(choices("plugin")),
        **{f"{kind}s": registered(kind) for kind in ("model", "encoder", "benchmark", "source")},
    }.items():
        print(
            f"{title}:\n{textwrap.indent(textwrap.fill(', '.join(names), 100, break_on_hyphens=False), '  ')}"
        )
