"""``python -m crwn_avalanche.lit``: Lightning's command line for a stream."""

import sys

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.lit.cli import StreamCLI

if __name__ == "__main__":
    try:
        StreamCLI()
    except CRWNError as error:
        sys.exit(f"error: {error}")
