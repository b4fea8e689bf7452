import sys

from crwn_avalanche.cli import main

if __name__ == "__main__":
    sys.exit(main())
