"""learn a stream of tasks"""

import dataclasses
import shlex
from argparse import ArgumentParser, Namespace

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.imports import gc_paused
from crwn_avalanche.cli._arguments import Stopped, add_run_arguments
from crwn_avalanche.cli._notices import mention_idle_gpu
from crwn_avalanche.experiments.config.config import find_configs, read_config
from crwn_avalanche.experiments.run.folder import check_free, default_folder, holds_run
from crwn_avalanche.experiments.terminal import print_results, say


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "config", nargs="?", help="a YAML file or a shipped config (default: a sample of MNIST)"
    )
    parser.add_argument(
        "--protocol", metavar="NAME", help="how to cut and evaluate: a shipped name or a file"
    )
    add_run_arguments(parser)


def execute(args: Namespace) -> None:
    name, out = args.config, args.out
    if name is None and args.resume and out is not None:
        if not (out / "config.yaml").is_file():
            raise CRWNError(f"{out} holds no run to resume: name a config to start one")
        name = str(out / "config.yaml")
    path, *others = find_configs(name or ("local-10d" if "data_root" in args.overrides else "sample"))
    if others:
        raise CRWNError(f"{name} is a folder of configs: run one of them, or all with `crwn compare {name}`")
    config = read_config(path, args.overrides)
    is_sample = config.data.get("name") == "RotationMNIST" and config.data.get("sample") in (True, "true")
    if name is None and config.name == "sample" and "name" not in args.overrides and not is_sample:
        data = str(config.data["name"]).rpartition(".")[2] or "run"
        config = dataclasses.replace(config, name=data)
    folder = out or default_folder(config, args.resume, args.overwrite)
    if not (args.resume or args.overwrite):
        check_free(folder)
    try:
        with gc_paused():
            from crwn_avalanche.experiments.run.runner import Run

        mention_idle_gpu(args.overrides.get("accelerator"), [config.accelerator])
        run = Run(config, folder if args.resume else None)
        results = run.execute(folder, resume=args.resume, overwrite=args.overwrite)
    except KeyboardInterrupt:
        flags = [] if out else ["--out", str(folder)]
        if holds_run(folder):
            flags.append("--resume")
        raise Stopped(*flags) from None
    if results is not None:
        print_results(results)
        if config.report:
            say(f"Report: {folder / 'report.html'}")
        say(f"Curves: tensorboard --logdir {shlex.quote(str(folder))}")
