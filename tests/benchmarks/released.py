"""This checkout against a released commit: python released.py [COMMIT] [results|manual|speed ...]

results: every config that the release shipped, cut short, must give the same accuracies and weights.
manual: the Python examples of the release's manual must run on this checkout.
speed: the two take turns at training, and the median ratio of their times is printed.
"""

import contextlib
import hashlib
import io
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def results(release):
    from crwn_avalanche import load
    from crwn_avalanche.cli import main

    found = {}
    for number, config in enumerate(sorted(Path(release, "configs").rglob("*.yaml"))):
        out = Path(tempfile.mkdtemp(dir="."), str(number))
        words = ["run", str(config), f"--out={out}", "--report=false", "--tasks=2"]
        words += [] if config.stem == "sample" else ["--data_root=data"]
        words += [] if config.stem == "split-mnist" else ["--recipe.steps=6"]
        with contextlib.redirect_stdout(io.StringIO()):
            assert main(words) == 0
        weights = hashlib.sha256()
        for key, tensor in sorted(load(out).state_dict().items()):
            weights.update(key.encode() + tensor.numpy().tobytes())
        stored = json.loads((out / "results.json").read_text())
        found[config.stem] = [stored["accuracy_matrix"], stored["data"]["fingerprint"], weights.hexdigest()]
    return found


def manual(release):
    import crwn_avalanche

    for model in (crwn_avalanche.FlyNet, crwn_avalanche.SupSupNet):
        model.default_recipe = model.default_recipe.replace(steps=2)
    count = 0
    for page in [Path(release, "README.md"), *sorted(Path(release, "docs").glob("*.md"))]:
        module = sys.modules["example"] = types.ModuleType("example")
        for skipped, code in re.findall(r"(<!-- not run -->\n)?```python\n(.*?)```", page.read_text(), re.S):
            if not skipped:
                with contextlib.redirect_stdout(io.StringIO()):
                    exec(compile(code, page.name, "exec"), vars(module))
                count += 1
    return count


def seconds(release):
    """Of the processor's time, for 200 steps and an evaluation of each method."""
    from avalanche.training.plugins import EvaluationPlugin

    import crwn_avalanche as crwn

    benchmark, times = crwn.RotationMNIST(2, sample=True), {}
    for cls in (crwn.CRWN, crwn.SupSup, crwn.MTL):
        strategy = cls(train_steps=200, evaluator=EvaluationPlugin(crwn.TaskMetrics(), loggers=[]))
        start = time.process_time()
        strategy.train(benchmark.train_stream[1])
        strategy.eval(benchmark.test_stream)
        times[cls.__name__] = time.process_time() - start
    return times


@contextlib.contextmanager
def worker(tree, release, folder):
    """A process on one version of the package, which runs the functions above when asked."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": folder}
    environment = {**os.environ, "PYTHONPATH": str(tree), "PYTHONWARNINGS": "ignore"}
    with subprocess.Popen(
        [sys.executable, __file__, "--serve", release], env=environment, **options
    ) as child:

        def ask(job):
            print(job, file=child.stdin, flush=True)
            return json.loads(child.stdout.readline())

        yield ask


def compare(commit="9065777", *jobs):
    sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
    from support import write_mnist

    from crwn_avalanche import RotationMNIST

    with tempfile.TemporaryDirectory() as folder:
        release, sample = Path(folder, "release"), RotationMNIST(1, sample=True).data
        subprocess.run(["git", "clone", "-q", ROOT, release], check=True)
        subprocess.run(["git", "-C", release, "checkout", "-q", commit], check=True)
        parts = []
        for task, count in ((sample.train[0], 513), (sample.test[0], 129)):
            x = task.inputs(task.targets.new_tensor(range(count)))[:, 0]
            parts += [((x * 0.3081 + 0.1307) * 255).round(), task.targets[:count]]
        write_mnist(Path(folder, "data"), *parts)
        with worker(release, release, folder) as old, worker(ROOT, release, folder) as new:
            jobs = jobs or ("results", "manual", "speed")
            if "results" in jobs:
                then, now = old("results"), new("results")
                print(
                    f"{len(then)} configs; these differ: {[name for name in then if then[name] != now[name]]}"
                )
            if "manual" in jobs:
                print(f"{new('manual')} examples of the release's manual ran")
            if "speed" in jobs:
                rounds = [(old("seconds"), new("seconds")) for _ in range(8)][1:]
                for name in rounds[0][0]:
                    ratio = statistics.median(now[name] / then[name] for then, now in rounds)
                    print(f"{name}: {ratio:.2f} times the release's time")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        for line in sys.stdin:
            print(json.dumps(globals()[line.strip()](sys.argv[2])), flush=True)
    else:
        compare(*sys.argv[1:])
