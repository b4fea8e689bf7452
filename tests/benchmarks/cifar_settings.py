"""The settings of the cifar100/ configs, chosen on validation data: python cifar_settings.py FOLDER [NAME ...]

A tenth of each training class is held out, and no test image is read. Each setting moves by factors of about 3
until neither neighbour scores better. The backbone's features are looked up once, for all trials.
"""

import functools
import sys
import warnings

import torch
from avalanche.training import supervised
from avalanche.training.plugins import EvaluationPlugin

import crwn_avalanche as crwn
from crwn_avalanche.models.features import encode_all
from crwn_avalanche.strategies.adopted import build_adopted

warnings.showwarning = lambda *details: None  # Avalanche switches its deprecation warnings on again
torch.set_num_threads(1)
images = crwn.SplitClasses(sys.argv[1], 1).data
encoder = crwn.MLP(images.input_shape, backbone="facebook/dinov2-small", backbone_crop=False)
encoder.metadata["preprocessing"] = images.preprocessing
x, y = encode_all(encoder, images.train[0]), images.train[0].targets
benchmark = crwn.SplitClasses((x, y), 10, test=(x, y), scenario="class", order_seed=1993, validation_size=0.1)


def with_gradients(name, lr, **arguments):
    recipe = crwn.Recipe(optimizer="adam", lr=lr, schedule="linear", epochs=5)
    metrics = crwn.TaskMetrics("valid")
    parts = {
        "model": crwn.MLP(x.shape[1], 100, width=512, depth=1),
        "recipe": recipe,
        "evaluator": EvaluationPlugin(metrics, loggers=[]),
    }
    if name == "joint":
        strategy = crwn.MTL(joint=True, **parts)
    else:
        strategy = build_adopted(getattr(supervised, name), arguments, eval_mb_size=512, **parts)
    strategy.train(benchmark.train_stream)
    strategy.eval(benchmark.valid_stream)
    return metrics.result()["final_accuracy"]


@torch.no_grad()
def solved(cls, shrinkage):
    model, data = cls(x.shape[1], 100, shrinkage=shrinkage), benchmark.data
    (train, labels), (valid, wanted) = (
        (torch.cat([t.inputs(torch.arange(len(t))) for t in tasks]), torch.cat([t.targets for t in tasks]))
        for tasks in (data.train, data.valid)
    )
    model.partial_fit(train, labels)
    return float((torch.cat([model(part).argmax(1) for part in valid.split(256)]) == wanted).double().mean())


def climb(name, trial, step):
    """``step`` counts along ..., 0.1, 0.3, 1, 3, ..., with 1 at 0."""

    def value(step):
        return float(f"{1 + 2 * (step % 2)}e{step // 2}")

    @functools.cache
    def score(step):
        accuracy = trial(value(step))
        print(f"  {name} {value(step):g}: {accuracy:.2%}", flush=True)
        return accuracy

    for direction in (1, -1):
        while score(step + direction) > score(step):
            step += direction
    print(f"{name}: {value(step):g}", flush=True)
    return value(step)


def der():
    lr = climb("DER lr", lambda lr: with_gradients("DER", lr, mem_size=2000), -6)
    climb("DER alpha", lambda alpha: with_gradients("DER", lr, mem_size=2000, alpha=alpha), -2)


SEARCHES = {
    "naive": lambda: climb("Naive lr", lambda lr: with_gradients("Naive", lr), -8),
    "replay": lambda: climb("Replay lr", lambda lr: with_gradients("Replay", lr, mem_size=2000), -6),
    "joint": lambda: climb("joint lr", lambda lr: with_gradients("joint", lr), -6),
    "slda": lambda: climb("SLDA shrinkage", functools.partial(solved, crwn.SLDA), -4),
    "fecam": lambda: climb("FeCAM shrinkage", functools.partial(solved, crwn.FeCAM), 0),
    "der": der,
}
for name in sys.argv[2:] or SEARCHES:
    SEARCHES[name]()
