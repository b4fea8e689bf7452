"""Contexts inside a network beside their peers: python contexts.py PACS OMNIGLOT OUT [--only ROW ...]

PACS holds DOMAIN/CLASS/image, and OMNIGLOT holds ALPHABET/CHARACTER/image. The rows for LoRA need peft. Each
method's rate moves by factors of about 3 until neither neighbour scores better on a fifth of the training
images of the first tasks, and only then is the test set used. Every run has a folder under OUT, so the same command
goes on from where it was stopped. Other flags, written as --threads=4 or --accelerator=gpu, go to every run.
"""

import argparse
import json
import math
import statistics
import time
from pathlib import Path

import torch
import torch.nn.functional as F

import crwn_avalanche as crwn
from crwn_avalanche import cli
from crwn_avalanche.experiments.config.config import find_configs, read_config
from crwn_avalanche.experiments.run.build import build_benchmark

parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
for name in ("pacs", "omniglot", "out"):
    parser.add_argument(name, type=Path)
parser.add_argument("--only", nargs="+", help="the rows whose names begin like this; `step` is the timing")
parser.add_argument("--network", default="timm/resnet18.a1_in1k")
parser.add_argument("--transformer", default="facebook/dinov2-small")
parser.add_argument("--seeds", type=int, default=3, help="for contexts, heads and copies on PACS")
parser.add_argument("--trial_tasks", type=int, default=2, help="the tasks on which a rate is chosen")
parser.add_argument("--moves", type=int, default=4, help="how far a rate may move from the config's")
args, passed_on = parser.parse_known_args()
PACS = [f"--data.path={args.pacs}", f"--model.network={args.network}"]


def run(folder, config, flags):
    file = args.out / folder / "results.json"
    done = file.exists() and json.loads(file.read_bytes())["complete"]
    flags = ("--evaluate=current", "--report=false", *flags, *passed_on)
    flags = {flag.partition("=")[0]: flag for flag in flags}.values()  # the later one counts
    if not done and cli.main(["run", config, *flags, f"--out={file.parent}", "--resume"]):
        raise SystemExit(f"{folder} failed")
    return json.loads(file.read_bytes())


def rate_flags(rate, head_rate):
    """A head with a rate of its own keeps it while the other rate moves."""
    scale = [f"--model.head_scale={head_rate / rate:.10f}"] if head_rate else []
    return [f"--recipe.lr={rate:.10f}", *scale]


def chosen_rate(name, config, flags, start, head_rate):
    validation = ["--split=valid", "--data.validation_size=0.2", f"--tasks={args.trial_tasks}"]

    def rate(step):
        """Along ..., 0.1, 0.3, 1, 3, ..., with 1 at 0. The config's own rate takes the place of the nearest."""
        return start if step == first else float(f"{1 + 2 * (step % 2)}e{step // 2}")

    def score(step):
        trial = [*validation, *flags, *rate_flags(rate(step), head_rate)]
        return run(f"{name}/valid-{rate(step):g}", config, trial)["mean_accuracy"]

    step = first = round(2 * math.log10(start))
    for direction in (1, -1):
        while abs(step + direction - first) <= args.moves and score(step + direction) > score(step):
            step += direction
    return rate(step)


@torch.no_grad()
def results_with_labels(folder):
    """Of a run with a router, whose own results are those without labels. Its folder cannot show forgetting."""
    model, tests = crwn.load(folder), build_benchmark(read_config(folder / "config.yaml")).data.test

    def accuracy(label, task):
        answers = [model(task.inputs(rows), label).argmax(1) for rows in torch.arange(len(task)).split(32)]
        return (torch.cat(answers) == task.targets).double().mean().item()

    last = [accuracy(label, task) for label, task in enumerate(tests)]
    size = sum(tensor.nbytes for tensor in model.task(0).state_dict().values())
    return {"accuracy_matrix": [last], "max_forgetting": None, "bytes_per_task": size}


def row(name, config, flags, seeds=1, start=None, head_rate=None, router=False):
    """A router does not change what a task learns, so a run with one gives two lines of the table."""
    if not wanted(name):
        return
    start = start or read_config(find_configs(config)[0]).recipe["lr"]
    rate = chosen_rate(name, config, flags, start, head_rate)
    flags = [*flags, *rate_flags(rate, head_rate), *["--strategy.router=true"] * router]
    runs = [run(f"{name}/seed-{seed}", config, [*flags, f"--seed={seed}"]) for seed in range(seeds)]

    def line(title, runs):
        by_seed = [result["accuracy_matrix"][-1] for result in runs]
        means = [100 * statistics.fmean(tasks) for tasks in by_seed]
        spread = f" ± {statistics.stdev(means):.2f}" if seeds > 1 else ""
        each = ", ".join(f"{100 * statistics.fmean(task):.2f}" for task in zip(*by_seed, strict=True))
        losses = [result["max_forgetting"] for result in runs]
        forgetting = "" if None in losses else f"{100 * statistics.fmean(losses):.2f}"
        cells = f"{statistics.fmean(means):.2f}{spread} | {each} | {forgetting}"
        add(f"| {title} | {rate:g} | {seeds} | {cells} | {runs[0]['bytes_per_task']:,} |")

    if router:
        line(name, [results_with_labels(args.out / name / f"seed-{seed}") for seed in range(seeds)])
    line(name + " without labels" * router, runs)


def add(line):
    lines.append(line)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "table.md").write_text("\n".join(lines) + "\n", encoding="utf-8")


def step_cost():
    """Processor seconds of a step of 32 images at 96 px, and of a pass without gradients. They take turns."""
    torch.set_num_threads(1)  # a thread that waits for another uses processor time too
    x, y = torch.randn(32, 3, 96, 96), torch.arange(32) % 7
    kernels = read_config(find_configs("pacs/contexts")[0]).model["kernels"]
    model = crwn.ModulatedNet(x.shape[1:], 7, network=args.network, kernels=kernels)
    model.add_task(0)
    channels = crwn.ModulatedNet(x.shape[1:], 7, network=args.network)
    channels.add_task(0)
    whole = model.merge(0).requires_grad_().train().to(memory_format=torch.channels_last)
    unchanged = model.merge(0)

    def stepping(forward, parameters):
        optimizer = torch.optim.Adam(parameters, 1e-3)

        def step():
            optimizer.zero_grad()
            F.cross_entropy(forward(x), y).backward()
            optimizer.step()

        return step

    jobs = {
        "a step of gains": stepping(lambda x: model(x, 0), model.task_parameters(0)),
        "a step of gains on channels alone": stepping(lambda x: channels(x, 0), channels.task_parameters(0)),
        "a step of fine-tuning": stepping(whole, whole.parameters()),
        "a pass of the original": lambda: unchanged(x),
        "a pass merged": lambda: merged(x),
        "a pass unmerged": torch.no_grad()(lambda: model(x, 0)),
    }
    jobs["a step of gains"]()
    merged, seconds = model.merge(0), {name: [] for name in jobs}
    for _ in range(10):
        for name, job in jobs.items():
            start = time.process_time()
            job()
            seconds[name].append(time.process_time() - start)
    difference = (model.merge(0)(x) - model(x, 0)).abs().max().item()
    times = ", ".join(f"{name} {min(each):.3f} s" for name, each in seconds.items())
    return f"\n{times}. Merged and unmerged logits differ by {difference:.1e}."


def wanted(name):
    return not args.only or name.startswith(tuple(args.only))


lines = ["| method | rate | seeds | accuracy | by task | max forgetting | bytes a task |", "| --- " * 7 + "|"]
for name in ("contexts", "heads", "copies"):
    row(f"pacs-{name}", f"pacs/{name}", PACS, args.seeds, router=name == "contexts")
default_adam = ["--recipe.beta1=0.9", "--recipe.warmup_steps=10"]
channels_alone = ["--model.kernels=0", "--model.head_scale=1", "--model.gain_storage=float32", *default_adam]
row("pacs-channels", "pacs/contexts", [*PACS, *channels_alone], args.seeds, start=0.03)
for name, head_rate in (("naive", 0.01), ("supsup", 0.01), ("batch-ensemble", 0.02)):
    row(f"pacs-{name}", f"pacs/{name}", PACS, head_rate=head_rate)
for rank, start in ((1, 0.01), (4, 0.003)):
    lora = ["--model=lora.LoRA", f"--model.rank={rank}"]
    row(f"lora-{rank}", "pacs/contexts", [*PACS, *lora], start=start, head_rate=0.01)
for name in ("contexts", "heads"):
    row(f"omniglot-{name}", f"omniglot/{name}", [f"--data.path={args.omniglot}", PACS[1]])
sketches = [
    f"--model.network={args.transformer}",
    "--data.task_order=[sketch]",
    "--data.size=98",
    "--tasks=1",
]
# One epoch, since a step in a transformer is expensive. The head keeps its three.
row(
    "sketches-contexts",
    "pacs/contexts",
    [PACS[0], *sketches, *channels_alone, "--recipe.epochs=1"],
    start=3e-3,
)
row("sketches-heads", "pacs/heads", [PACS[0], *sketches])
if wanted("step"):
    add(step_cost())
print(*lines, sep="\n")
