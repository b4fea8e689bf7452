import sys
from pathlib import Path

if __name__ == "__main__":
    # `python -m` puts the working folder first on the path, and that may be a run received from a stranger.
    if Path(sys.path[0]) == Path.cwd():
        del sys.path[0]
    from crwn_avalanche.cli import main

    sys.exit(main())
