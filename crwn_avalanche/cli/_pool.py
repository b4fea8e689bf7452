"""The pool that ``--jobs`` and ``--scheduler`` ask for."""

import importlib.util
from argparse import Namespace
from collections.abc import Sequence

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.experiments.config.config import Config
from crwn_avalanche.experiments.jobs.pool import Pool, takes_any_device


def open_pool(args: Namespace, configs: Sequence[Config]) -> Pool:
    """Return a pool on this machine, or connect to the cluster."""
    if args.scheduler is None:
        return Pool(args.jobs)
    if not args.scheduler.strip():
        raise CRWNError("--scheduler is empty: give an address, as in tcp://HOST:8786")
    for config in configs:
        if not takes_any_device(config):
            raise CRWNError(
                f"{config.name} sets devices or num_nodes, but a cluster gives each job one device: pass "
                "--devices 1 --num_nodes 1"
            )
    if importlib.util.find_spec("distributed") is None:
        raise CRWNError('--scheduler needs Dask: pip install "dask[distributed]"')
    from crwn_avalanche.experiments.jobs.cluster import Cluster

    return Cluster(args.scheduler, args.jobs)
