"""The feature store: python store.py CIFAR100_FOLDER [start|rate ...]

start: the seconds from the command to the first training step, with the store filled.
rate: encoding into an empty store against the bare network, in turns and on the same cores.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PLUGIN = """
import os
from avalanche.core import SupervisedPlugin

class Stop(SupervisedPlugin):
    def after_training_iteration(self, strategy, **kwargs):
        os._exit(42)
"""


def start(source):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "stop.py").write_text(PLUGIN)
        command = [
            sys.executable,
            "-m",
            "crwn_avalanche",
            "run",
            "cifar100/replay",
            f"--data.source={source}",
        ]
        for order in (1, 2, 3):
            words = [f"--data.order_seed={order}", "--strategy.plugins=[stop.Stop]", f"--out={order}"]
            before = time.perf_counter()
            assert subprocess.run([*command, *words], cwd=folder).returncode == 42
            print(f"class order {order}: the first step after {time.perf_counter() - before:.1f} s")


def rate(source):
    import torch

    from crwn_avalanche import MLP, SplitClasses
    from crwn_avalanche.data.tasks import TaskData
    from crwn_avalanche.features.chunks import cores
    from crwn_avalanche.training.features import encode_all

    class Some(TaskData):
        def __init__(self, whole, first):
            super().__init__(whole.targets[:128])
            self.inputs = lambda rows: whole.inputs(rows + first)

    data = SplitClasses(source, 10).data
    model = MLP(data.input_shape, backbone="facebook/dinov2-small", backbone_crop=False)
    model.metadata["preprocessing"] = data.preprocessing
    data.train[0].inputs(torch.arange(1))  # a task is decoded at once, which 128 images should not pay for
    images, ratios = torch.rand(8, 3, 224, 224), []
    rough = torch.autocast("cpu", torch.bfloat16, enabled=model.backbone.precision == "bfloat16")
    torch.set_num_threads(cores())
    with tempfile.TemporaryDirectory() as os.environ["CRWN_CACHE"]:
        for turn in range(3):
            before = time.perf_counter()
            encode_all(model, Some(data.train[0], 128 * turn))
            between = time.perf_counter()
            with torch.inference_mode(), rough:
                for _ in range(16):
                    model.backbone.network(images)
            ours, bare = 128 / (between - before), 128 / (time.perf_counter() - between)
            ratios.append(ours / bare)
            print(f"store {ours:.1f}, bare network {bare:.1f} images/s")
    print(f"{statistics.median(ratios):.2f} of the bare network's rate on {cores()} cores")


if __name__ == "__main__":
    for job in sys.argv[2:] or ["start", "rate"]:
        globals()[job](Path(sys.argv[1]).absolute())
