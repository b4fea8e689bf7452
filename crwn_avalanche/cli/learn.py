"""make a model from labelled images, or add classes, examples or a task to one"""

from argparse import ArgumentParser, Namespace

import crwn_avalanche as crwn
from crwn_avalanche._utils.imports import gc_seldom
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche._utils.text import counted
from crwn_avalanche.cli._arguments import (
    accept_data_keys,
    add_accelerator,
    add_model_arguments,
    data_keys,
    stored_where,
)
from crwn_avalanche.cli._notices import mention_idle_gpu
from crwn_avalanche.experiments.terminal import say

_OPTIONS = (
    "out",
    "task",
    "relabel",
    "dry_run",
    "backbone",
    "backbone_size",
    "centroids",
    "adapt",
    "accelerator",
)


def add_arguments(parser: ArgumentParser) -> None:
    accept_data_keys(parser, *(f"--{name}" for name in _OPTIONS))
    add_model_arguments(parser)
    parser.add_argument("images", type=user_path, metavar="PATH", help="labelled data, as a run reads it")
    parser.add_argument("--task", metavar="NAME", help="the task that the images belong to")
    parser.add_argument("--relabel", action="store_true", help="known images take their new label")
    add_accelerator(parser)
    new = parser.add_argument_group("for a new model")
    new.add_argument(
        "--backbone", metavar="NAME", help="a pretrained network, or none (default: facebook/dinov2-small)"
    )
    new.add_argument(
        "--backbone_size", type=int, metavar="PIXELS", help="the side of the images that it gets"
    )
    new.add_argument("--centroids", type=int, metavar="N", help="how many centroids each class keeps")
    new.add_argument(
        "--adapt",
        nargs="?",
        const="gains",
        choices=("gains", "lora", "full"),
        help="adapt the network to these first images (default: gains)",
    )


def execute(args: Namespace) -> None:
    gc_seldom()
    options = data_keys(args) | {name: getattr(args, name) for name in _OPTIONS}
    mention_idle_gpu(args.accelerator)
    update = crwn.learn(args.folder, args.images, **options)
    if update.created:
        say(f"New model: {args.folder}")
    elif update.task is not None:
        say(f"New task: {update.task}")
    for name, count in update.images.items():
        say(f"{name}: {counted(count, 'image')}" + (", a new class" if name in update.new_classes else ""))
    if update.relabelled:
        say(f"Of these, known under another label: {counted(update.relabelled, 'image')}")
    for name in update.removed_classes:
        say(f"{name}: removed, since it has no image left")
    if update.skipped:
        say(f"Left out, as learned already: {counted(update.skipped, 'image')}")
    if update.estimate is not None:
        say(f"Held-out accuracy: {update.estimate}")
    elif update.images and not args.dry_run:
        say("An estimate needs two classes and ten images to hold out: score the model with crwn evaluate.")
    say(stored_where(args))
