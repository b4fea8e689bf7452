"""Every method with the better schedule and a rate chosen on validation data, on the first six rotations.

    python tests/benchmarks/fairness.py --data_root data [NAME...]

The rate moves by factors of about 3 until both its neighbours score worse on a tenth of the training data.
The rows with the paper's recipe tell the gain of the encoder from that of the recipe.
"""

import argparse
import functools

from avalanche.training.plugins import EvaluationPlugin

import crwn_avalanche as crwn

BETTER = crwn.Recipe(optimizer="adam", schedule="linear", warmup_steps=30, epochs=3)
RATES = (3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
# The model, the first rate to try, and how many tasks to try it on: two where tasks share weights.
TUNED = {
    "mtl": (crwn.MTLNet, 3e-3, 1),
    "supsup": (crwn.SupSupNet, 1e-3, 1),
    "psp": (crwn.PSPNet, 1e-3, 2),
    "batch-ensemble": (crwn.BatchEnsembleNet, 0.03, 2),
    "paper-encoder": (functools.partial(crwn.FlyNet, start="zero"), 0.3, 1),
}
FIXED = {
    "paper-encoder-paper-recipe": (crwn.FlyNet, crwn.Recipe()),
    "local-encoder-paper-recipe": (
        functools.partial(crwn.FlyNet, encoder="local", start="random"),
        crwn.Recipe(),
    ),
    "local-encoder": (functools.partial(crwn.FlyNet, encoder="local"), None),
}


def measure(model, recipe, benchmark, split):
    metrics = crwn.TaskMetrics(split)
    strategy = crwn.CRWN(model=model(), recipe=recipe, evaluator=EvaluationPlugin(metrics, loggers=[]))
    for position, experience in enumerate(benchmark.train_stream):
        strategy.train(experience)
        strategy.eval(benchmark.streams[split][position])
    strategy.eval(benchmark.streams[split])
    return metrics.result()


def tune(name, root, known):
    model, start, tasks = TUNED[name]
    benchmark = crwn.RotationMNIST(angles=[40, 50][:tasks], dataset_root=root, validation_size=0.1)
    # BatchEnsemble's first task trains a whole network, as each of MTL's does, so it takes MTL's rate.
    first = (known.get("mtl") or tune("mtl", root, known)).lr if name == "batch-ensemble" else None

    @functools.cache
    def score(place):
        recipe = BETTER.replace(lr=RATES[place], first_task_lr=first)
        accuracy = measure(model, recipe, benchmark, "valid")["mean_accuracy"]
        print(f"  {name} at {RATES[place]}: {100 * accuracy:.2f} on validation data", flush=True)
        return accuracy

    place = RATES.index(start)
    while (best := max(range(len(RATES))[max(place - 1, 0) : place + 2], key=score)) != place:
        place = best
    known[name] = BETTER.replace(lr=RATES[place], first_task_lr=first)
    return known[name]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=[*TUNED, *FIXED])
    parser.add_argument("--data_root", required=True)
    arguments = parser.parse_args()
    benchmark, known = crwn.RotationMNIST(6, dataset_root=arguments.data_root), {}
    for name in arguments.names:
        model, recipe = FIXED.get(name) or (TUNED[name][0], tune(name, arguments.data_root, known))
        result = measure(model, recipe, benchmark, "test")
        final, learning = 100 * result["mean_accuracy"], 100 * result["learning_accuracy"]
        rate = recipe.lr if recipe else "default"
        print(f"{name}: rate {rate}, final {final:.2f}, right after learning {learning:.2f}", flush=True)


if __name__ == "__main__":
    main()
