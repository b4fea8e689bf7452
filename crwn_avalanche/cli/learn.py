"""add classes, examples or a task to a stored model, without its old data"""

from argparse import ArgumentParser, Namespace

import crwn_avalanche as crwn
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche._utils.text import counted
from crwn_avalanche.experiments.terminal import say


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=user_path, metavar="DIR", help="a run, or a model that has grown before"
    )
    parser.add_argument(
        "images", type=user_path, metavar="PATH", help="a folder with a folder for each class"
    )
    parser.add_argument("--out", type=user_path, metavar="DIR", help="where the grown model of a run goes")
    parser.add_argument("--task", metavar="NAME", help="learn the images as a new task")
    parser.add_argument("--choose-again", action="store_true", help="let the model choose its ridge anew")


def execute(args: Namespace) -> None:
    lesson = crwn.learn(
        args.folder, args.images, out=args.out, task=args.task, choose_again=args.choose_again
    )
    if lesson.task is not None:
        say(f"New task: {lesson.task}")
    for name, count in lesson.images.items():
        say(f"{name}: {counted(count, 'image')}" + (", a new class" if name in lesson.new_classes else ""))
    if lesson.skipped:
        say(f"Left out, as learned already: {counted(lesson.skipped, 'image')}")
    if lesson.accuracy is not None:
        say(f"Accuracy on held-out images: {lesson.accuracy:.1%}")
    elif lesson.images:
        say("There were too few images to hold any out.")
    say(f"The model is in {args.out or args.folder}")
