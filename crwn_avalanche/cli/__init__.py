"""The ``crwn`` command. Each file here without a leading underscore is the command of its name.

Such a file has its help as its docstring, ``execute(args)``, and ``add_arguments(parser)`` if it takes any. It
imports torch only inside ``execute``, so that help and whatever can be refused without torch come at once.
"""

from crwn_avalanche.cli._program import main

__all__ = ["main"]
