"""How well a trained model of the 36 rotations does with and without task labels.

    python tests/benchmarks/routing.py RUN --data_root data [--images 100]

RUN is a run of router, or of SupSup. Without labels, each task is scored on IMAGES test images of its own.
"""

import argparse

import torch

import crwn_avalanche as crwn


def show(name, hits):
    print(f"{name:46}{100 * torch.cat(hits).double().mean():6.2f}")


def strangers(x):
    black, white = x.min(), x.max()
    return {
        "blank images": torch.full_like(x, black),
        "noise": black + (white - black) * torch.rand_like(x),
        "inverted digits": black + white - x,
        "digits with shuffled pixels": x.flatten(1)[:, torch.randperm(784)].view_as(x),
        "digits shifted by 8 pixels": x.roll(8, -1),
    }


def describe_router(model, samples):
    def route(x, **options):
        return model.router.route(model, x, **options)

    routes = {t: route(x) for t, (x, _) in samples.items()}
    show("task named from one image", [r.tasks == t for t, r in routes.items()])
    batches = [(t, part) for t, (x, _) in samples.items() for part in x.split(16) if len(part) == 16]
    show("task named from 16 images", [route(x, same_task=True).tasks[:1] == t for t, x in batches])
    show("flagged unknown: digits of known tasks", [r.unknown for r in routes.values()])
    for name, x in strangers(samples[0][0]).items():
        show(f"flagged unknown: {name}", [route(x).unknown])
    print("router bytes a task:", sum(tensor.nbytes for tensor in model.router.task(0).buffers()))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run")
    parser.add_argument("--data_root", required=True)
    parser.add_argument("--images", type=int, default=100)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, data = crwn.load(arguments.run), crwn.RotationMNIST(dataset_root=arguments.data_root).data
    samples, given = {}, []
    for label in model.task_labels:
        test = data.test[label]
        x, rows = test.inputs(torch.arange(len(test))), torch.randperm(len(test))[: arguments.images]
        given.append(model(x, label).argmax(1) == test.targets)
        samples[label] = x[rows], test.targets[rows]
    show("accuracy, label given, all test images", given)
    show("accuracy, label given", [model(x, t).argmax(1) == y for t, (x, y) in samples.items()])

    def unlabelled(x):
        return model(x) if model.router else model(x, model.infer_task(x, per_image=True))

    show("accuracy, no label, image by image", [unlabelled(x).argmax(1) == y for x, y in samples.values()])
    if model.router:
        describe_router(model, samples)


if __name__ == "__main__":
    main()
