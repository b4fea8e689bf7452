"""This checkout against a released commit: python released.py [COMMIT] [results|manual|speed|runs|sample ...]

results: every config that the release shipped, cut short, must give the release's accuracies, up to rounding.
    Digits stand in for the photographs, and the configs' pretrained networks are downloaded.
manual: the release's Python examples must run on this checkout, and its commands and configs must be accepted.
speed: the two take turns at training, and the median ratio of their times is printed.
runs: the whole of the paper's run, with its report. It needs two cores and --data_root.
sample: the whole of `crwn run`, with its report, in eight pairs. It needs two cores.

The status is 1 if a config differs or an example fails.
"""

import argparse
import compileall
import contextlib
import fnmatch
import functools
import io
import json
import os
import re
import runpy
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parents[2]
KEPT = []  # what a worker needs again at the next call
ANSWER = "answer: "  # which tells a worker's answer from whatever else is printed
ROUNDING = 1.0  # points of accuracy, which allows one test image to change sides
SCRIPTS = {
    "paper.py": "--data-root data --tasks 3 --steps 20",
    "compare.py": "--data-root data --steps 20 --units 300",
    "contexts.py": "--tasks 2 --epochs 1",
    "own_images.py": "../known ../more ../more/9/0.png --backbone timm/resnet18.a1_in1k --size 32 --units 400",
}


def write_data(folder):
    """A small MNIST, and digits as image files: ten classes, two tasks, and classes that come later."""
    sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
    import torch
    from PIL import Image
    from support import write_mnist

    from crwn_avalanche import RotationMNIST

    sample, splits = RotationMNIST(1, sample=True), {}
    for split, stream, count in (("train", sample.train_stream, 513), ("test", sample.test_stream, 129)):
        x, y = zip(*(stream[0].dataset[number][:2] for number in range(count)), strict=True)
        splits[split] = ((torch.stack(x)[:, 0] * 0.3081 + 0.1307) * 255).round().byte(), torch.tensor(y)
    write_mnist(folder / "data", *splits["train"], *splits["test"])

    def save(place, split, digits, turn=0):
        x, y = splits[split]
        for digit in digits:
            Path(folder, place, str(digit)).mkdir(parents=True)
            for number, pixels in enumerate(x[y == digit][:20].rot90(turn, (1, 2))):
                image = Image.fromarray(pixels.numpy()).convert("RGB").resize((32, 32))
                image.save(Path(folder, place, str(digit), f"{number}.png"))

    for split in splits:
        save(f"classes/{split}", split, range(10))
        for turn in range(2):
            save(f"tasks/turn-{turn}/{split}", split, range(10), turn)
    save("known", "train", range(3))
    save("more", "train", [9])


def cut_short(path):
    """The flags that make a config learn two small tasks."""
    config = yaml.safe_load(path.read_text(encoding="utf-8"))
    data, model = config.get("data", {}), config.get("model", {})
    flags = {"report": "false", "tasks": 2}
    if "ClosedForm" not in str(config.get("strategy")):
        flags["recipe.steps"] = 10
    if "source" in data:
        flags |= {"data.source": "./classes", "data.n_experiences": 2}
    elif "path" in data:
        flags |= {"data.path": "tasks", "data.size": 32}
    elif path.stem != "sample":
        flags["data_root"] = "data"
    if "backbone" in model:
        flags["model.backbone_size"] = 56
    if model.get("name") in ("ClosedFormNet", "RanPAC") and "source" in data:
        flags["model.units"] = 2400
    flags |= {f"model.{key}": 2400 for key in ("units", "encoder_units") if key in model and "source" in data}
    return [f"--{key}={value}" for key, value in flags.items()]


def accuracies(name, flags):
    """The accuracy matrix of a shipped config, as one list, or else why it failed."""
    from crwn_avalanche.cli import main

    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stderr(io.StringIO()) as errors:
        if main(["run", name, f"--out={out}", *flags]):
            return errors.getvalue().strip()
        matrix = json.loads(Path(out, "results.json").read_bytes())["accuracy_matrix"]
    return [cell for row in matrix for cell in row]


def results(release, old, new, only):
    """Print each config's largest difference, and return how many fail."""
    failures = 0
    for path in sorted(Path(release, "configs").rglob("*.yaml")):
        name = path.relative_to(release / "configs").with_suffix("").as_posix()
        if not fnmatch.fnmatch(name, only):
            continue
        with ThreadPoolExecutor(2) as pool:
            then, now = pool.map(lambda ask: ask("accuracies", name, cut_short(path)), (old, new))  # noqa: B023
        if isinstance(then, str) or isinstance(now, str):
            holds, seen = False, f"release: {then}; checkout: {now}"
        else:
            gap = 100 * max(abs((one or 0) - (other or 0)) for one, other in zip(then, now, strict=True))
            last = f"the last is {100 * then[-1]:.2f} in the release, and now {100 * now[-1]:.2f}"
            holds, seen = gap <= ROUNDING, f"accuracies differ by up to {gap:.2f} points; {last}"
        print("holds" if holds else "FAILS", name, "-", seen, flush=True)
        failures += not holds
    return failures


def examples(path):
    """Try the examples of a page, or a script, in a new folder. Returns their number and the errors."""
    import crwn_avalanche

    for model in (crwn_avalanche.FlyNet, crwn_avalanche.SupSupNet):
        model.default_recipe = model.default_recipe.replace(steps=2)
    path, home, errors = Path(path), Path.cwd(), []
    module = sys.modules["example"] = types.ModuleType("example")
    checks = {
        "python": lambda code: exec(compile(code, path.name, "exec"), vars(module)),
        "sh": check_commands,
    }
    checks["yaml"] = check_config
    blocks = re.findall(r"(<!-- not run -->\n)?```(\w+)\n(.*?)```", path.read_text(encoding="utf-8"), re.S)
    if path.suffix == ".py":
        sys.argv = [str(path), *SCRIPTS[path.name].split()]
        attempts = [functools.partial(runpy.run_path, str(path), run_name="__main__")]
    else:
        attempts = [
            functools.partial(checks[kind], code)
            for skip, kind, code in blocks
            if kind in checks and not skip
        ]
    os.chdir(tempfile.mkdtemp(dir="."))
    Path("data").symlink_to(home / "data")
    if path.name == "new-method.md":  # the page says to save its first example under this name
        Path("low_rank.py").write_text(next(code for _, kind, code in blocks if kind == "python"))
    for number, attempt in enumerate(attempts, 1):
        try:
            attempt()
        except (Exception, SystemExit) as error:
            errors.append(f"example {number}: {type(error).__name__}: {error}")
    os.chdir(home)
    return len(attempts), errors


def check_config(text):
    from crwn_avalanche.experiments.config.config import read_config
    from crwn_avalanche.experiments.config.sections import complete

    Path("example.yaml").write_text(text, encoding="utf-8")
    complete(read_config(Path("example.yaml")))


def check_commands(text):
    """Parse each command, and check its flags against the shipped configs that it names. None is run."""
    from crwn_avalanche.cli._program import parse
    from crwn_avalanche.experiments.config.config import find_configs, read_config, shipped_names
    from crwn_avalanche.experiments.config.sections import complete

    for line in text.replace("\\\n", " ").splitlines():
        if line.startswith("crwn "):
            args = parse(shlex.split(line, comments=True)[1:])
            for name in {*getattr(args, "configs", ()), getattr(args, "config", None)} & {*shipped_names()}:
                complete(read_config(find_configs(name)[0], args.overrides))


def manual(release, new, only):
    """Print what fails on each page of the release's manual, and return how many examples do."""
    failures, docs = 0, release / "docs"
    for path in [release / "README.md", *sorted(docs.glob("*.md")), *sorted(docs.glob("examples/*.py"))]:
        if fnmatch.fnmatch(path.name, only):
            count, errors = new("examples", path)
            print(
                "FAILS" if errors else "holds", path.name, f"- {count} examples", *errors, sep=" ", flush=True
            )
            failures += len(errors)
    return failures


def seconds():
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


def training_seconds(root, steps, task):
    """Of one task of the paper's, with the metrics of ``speed.py`` on."""
    from avalanche.evaluation.metrics import accuracy_metrics, forgetting_metrics
    from avalanche.training.plugins import EvaluationPlugin

    import crwn_avalanche as crwn

    if not task:
        accuracy = accuracy_metrics(epoch=True, experience=True, stream=True)
        evaluator = EvaluationPlugin(accuracy, forgetting_metrics(experience=True, stream=True), loggers=[])
        KEPT[:] = crwn.CRWN(train_steps=steps, evaluator=evaluator), crwn.RotationMNIST(dataset_root=root)
    strategy, experience, start = KEPT[0], KEPT[1].train_stream[task], time.perf_counter()
    strategy.train(experience)
    return time.perf_counter() - start


@contextlib.contextmanager
def checkout(commit):
    """A folder with the project at that commit, compiled as an installed package is."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["git", "clone", "-q", ROOT, folder], check=True)
        subprocess.run(["git", "-C", folder, "checkout", "-q", commit], check=True)
        compileall.compile_dir(Path(folder, "crwn_avalanche"), quiet=1)
        yield Path(folder)


def environment(tree):
    return {**os.environ, "PYTHONPATH": str(tree), "PYTHONWARNINGS": "ignore", "OMP_NUM_THREADS": "1"}


@contextlib.contextmanager
def worker(tree, folder, **variables):
    """A process on one version of the package, which runs the functions above when asked."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": folder}
    with subprocess.Popen(
        [sys.executable, __file__, "--serve"], env=environment(tree) | variables, **options
    ) as child:

        def ask(*call):
            print(json.dumps(call, default=str), file=child.stdin, flush=True)
            answer = next(line for line in child.stdout if line.startswith(ANSWER))
            return json.loads(answer.removeprefix(ANSWER))

        yield ask


@contextlib.contextmanager
def crwn_run(tree, *words):
    """The process of a ``crwn run`` on one version, and its folder."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "crwn_avalanche", "run", *words, "--out=run"]
        with subprocess.Popen(command, cwd=folder, env=environment(tree), stdout=subprocess.PIPE) as process:
            yield process, Path(folder, "run")


def whole_run(tree, *words):
    """The results of a ``crwn run``, with its ``wall`` seconds and its ``peak`` memory in MiB."""
    start = time.perf_counter()
    with crwn_run(tree, *words) as (process, folder):
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        measured = {"wall": time.perf_counter() - start, "peak": usage.ru_maxrss / 1024}
        return {**json.loads((folder / "results.json").read_bytes()), **measured}


def runs(release, root, flags):
    """Each version has a core. The longer run ends without a busy neighbour, which is in its favour."""
    paper = ["paper/flynet-10d", f"--data_root={root.absolute()}", *flags]
    with ThreadPoolExecutor(2) as pool:
        then, now = pool.map(lambda tree: whole_run(tree, *paper), (release, ROOT))
    for version, run in (("release", then), ("checkout", now)):
        print(
            f"{version}: {run['wall']:.1f} s (training {run['train_seconds']:.1f}, evaluation "
            f"{run['eval_seconds']:.1f}), peak {run['peak']:.0f} MiB, accuracy {100 * run['mean_accuracy']:.2f}"
        )
    print(f"{then['wall'] / now['wall']:.2f} times as fast, in {now['wall'] / then['wall']:.0%} of the time")


def sample(release, flags):
    """Two cores each take four pairs of runs in turns, in opposite orders, so every run has a busy neighbour."""

    def pairs(order):
        return [{tree: whole_run(tree, *flags)["wall"] for tree in order} for _ in range(4)]

    with ThreadPoolExecutor(2) as pool:
        walls = [pair for lane in pool.map(pairs, [(release, ROOT), (ROOT, release)]) for pair in lane]
    for pair in walls:
        print(f"release {pair[release]:.1f} s, checkout {pair[ROOT]:.1f} s")
    ratios = sorted(pair[release] / pair[ROOT] for pair in walls)
    median = statistics.median(ratios)
    print(
        f"{median:.2f} times as fast ({ratios[0]:.2f} to {ratios[-1]:.2f}), in {1 / median:.0%} of the time"
    )


def compare(release, jobs, only):
    """Returns the number of failures. Each version has its own cache, so neither reads the other's features."""
    with (
        tempfile.TemporaryDirectory() as folder,
        worker(release, folder, CRWN_CACHE=f"{folder}/old-cache") as old,
        worker(ROOT, folder, CRWN_CACHE=f"{folder}/new-cache") as new,
    ):
        write_data(Path(folder))
        failures = results(release, old, new, only) if "results" in jobs else 0
        if "speed" in jobs:
            rounds = [(old("seconds"), new("seconds")) for _ in range(8)][1:]
            for name in rounds[0][0]:
                ratio = statistics.median(now[name] / then[name] for then, now in rounds)
                print(f"{name}: {ratio:.2f} times the release's time")
        if "manual" in jobs:  # last, since it changes the models' default recipes
            failures += manual(release, new, only)
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `crwn run`.")
    parser.add_argument("commit", nargs="?", default="9f6fad4")
    parser.add_argument("jobs", nargs="*", default=["results", "manual", "speed"])
    parser.add_argument("--data_root", type=Path, default=Path("data"))
    parser.add_argument("--only", default="*", metavar="PATTERN", help="of the configs' or the pages' names")
    args, flags = parser.parse_known_args()
    with checkout(args.commit) as release:
        if "runs" in args.jobs:
            runs(release, args.data_root, flags)
        if "sample" in args.jobs:
            sample(release, flags)
        if set(args.jobs) - {"runs", "sample"}:
            sys.exit(bool(compare(release, args.jobs, args.only)))


if __name__ == "__main__":
    if sys.argv[1:] == ["--serve"]:
        for job, *arguments in map(json.loads, sys.stdin):
            print(f"\n{ANSWER}{json.dumps(globals()[job](*arguments))}", flush=True)
    else:
        main()
