"""The pooled encoder with a router, blends and the closed form on two processes, against one."""

from types import SimpleNamespace

import pytest
from processes import finished, ranks, started
from scripts import beyond
from support import largest_difference, same_state

from crwn_avalanche import BlendPlugin, CRWNError


@pytest.mark.slow
def test_two_processes_give_the_results_of_one(tiny_root, tmp_path):
    with started(beyond.__file__, tiny_root, tmp_path) as process:
        finished(process)
    one, (first, second) = beyond.run(tiny_root), ranks(tmp_path)
    for name, mode, tolerance in [("pooled", "task", 0), ("blend", "data", 1e-5), ("solved", "data", 1e-7)]:
        assert first[name]["mode"] == mode
        assert first[name]["scores"] == one[name]["scores"] and one[name]["scores"]["mean_accuracy"] > 0
        assert same_state(first[name]["state"], second[name]["state"])
        assert largest_difference(first[name]["state"], one[name]["state"]) <= tolerance


def test_blends_refuse_tasks_learned_side_by_side():
    with pytest.raises(CRWNError, match="parallel='data'"):
        BlendPlugin().before_training(SimpleNamespace(parallel="task"))
