"""What blended scores gain, on training images alone: python blend.py CIFAR100_FOLDER

Each case learns the first images of each class, and is scored on the last 60 of the training images of each.
"""

import sys

import torch
from torchmetrics.functional.classification import multiclass_calibration_error

from crwn_avalanche import ClosedFormNet, SplitClasses

benchmark = SplitClasses(sys.argv[1], 1)
images = benchmark.data.train[0]
of_class = [(images.targets == label).nonzero()[:, 0] for label in range(100)]
held = torch.cat([rows[-60:] for rows in of_class])
rank = torch.randperm(100, generator=torch.Generator().manual_seed(0))
CASES = {
    "5 a class": torch.full((100,), 5),
    "20 a class": torch.full((100,), 20),
    "60 a class, but 5 for ten classes": torch.where(rank < 10, 5, 60),
    "from 300 down to 5 a class": (300 * (5 / 300) ** (rank / 99)).round().long(),
}

for name, counts in CASES.items():
    learned = torch.cat([rows[:count] for rows, count in zip(of_class, counts, strict=True)])
    for settings in ({"blend": False, "balance": 0.5}, {"blend": True}):
        model = ClosedFormNet(
            (3, 32, 32),
            100,
            encoder="squares",
            backbone="facebook/dinov2-small",
            backbone_crop=False,
            **settings,
        )
        model.metadata["preprocessing"] = benchmark.data.preprocessing
        with torch.no_grad(), model.storing():
            model.partial_fit(images.inputs(learned), images.targets[learned])
            scores = torch.cat([model(images.inputs(rows)) for rows in held.split(500)])
        accuracy = (scores.argmax(1) == images.targets[held]).float().mean()
        error = multiclass_calibration_error(model.catalog.probabilities(scores), images.targets[held], 100)
        print(f"{name}, {settings}: accuracy {accuracy:.2%}, calibration error {error:.3f}", flush=True)
