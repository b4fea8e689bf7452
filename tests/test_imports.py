import subprocess
import sys

PROGRAM = """
from crwn_avalanche._utils.imports import gc_paused

with gc_paused():
    class Solver:
        def __del__(self):
            print("freed")

    solver = Solver()
    solver.cycle = solver
del solver
"""


def test_what_a_command_imported_is_freed_at_exit():
    # Libraries built with nanobind report every object that outlives the interpreter.
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True) == "freed\n"
