"""list or clear the store of features that backbones have computed"""

from argparse import ArgumentParser, Namespace

from crwn_avalanche._utils.errors import CRWNError, suggest
from crwn_avalanche._utils.text import MISSING, amount, counted
from crwn_avalanche.experiments.terminal import print_table, say


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--clear", nargs="?", const=True, metavar="ID", help="remove one part, or all of them"
    )


def execute(args: Namespace) -> None:
    from crwn_avalanche.features.store import feature_stores

    # A part is known by its file's name and not by its summary, since a damaged one must be removable too.
    stores = {store.path.stem[:8]: store for store in feature_stores()}
    if not stores and args.clear in (None, True):
        say("The feature store is empty.")
    elif args.clear is None:
        texts, numbers = ("id", "network", "size", "precision"), ("images", "bytes")
        rows = (
            [*(about.get(key) or MISSING for key in texts), *(amount(about[key]) for key in numbers)]
            for about in (store.summary() for store in stores.values())
        )
        print_table([*texts, *numbers], rows, texts=len(texts))
    else:
        chosen = [store for name, store in stores.items() if args.clear in (True, name)]
        if not chosen:
            advice = suggest(args.clear, stores) if stores else "It is empty."
            raise CRWNError(f"the feature store has no part {args.clear!r}. {advice}")
        for store in chosen:
            store.clear()
        say(f"Removed {counted(len(chosen), 'part')} of the feature store.")
