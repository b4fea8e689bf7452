"""Four methods learn MNIST's digits two at a time, and must then tell all ten apart."""

import argparse

from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin

import crwn_avalanche as crwn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data-root", help="a folder that holds MNIST/raw (default: download it)")
parser.add_argument("--steps", type=int, default=300, help="for each task, where a method takes gradients")
parser.add_argument("--units", type=int, default=2000, help="the random features of ClosedFormNet")
args = parser.parse_args()

benchmark = crwn.SplitDigits(dataset_root=args.data_root, scenario="class")


def compare(name, strategy_class, **arguments):
    metrics = crwn.TaskMetrics()
    strategy = strategy_class(evaluator=EvaluationPlugin(metrics, loggers=[]), **arguments)
    for position, experience in enumerate(benchmark.train_stream):
        strategy.train(experience)
        strategy.eval(benchmark.test_stream[: position + 1])
    result, megabytes = metrics.result(), strategy.memory_bytes() / 1e6
    print(f"{name:12}{result['final_accuracy']:10.1%}{result['max_forgetting']:12.1%}{megabytes:12.2f}")


print(f"{'method':12}{'accuracy':>10}{'forgetting':>12}{'memory, MB':>12}")
# The strategy CRWN trains any model that takes gradients, and accepts Avalanche's plugins.
compare("naive", crwn.CRWN, model=crwn.MLP(), train_steps=args.steps)
compare("replay", crwn.CRWN, model=crwn.MLP(), train_steps=args.steps, plugins=[ReplayPlugin(mem_size=200)])
compare("class-means", crwn.ClosedForm, model=crwn.NCM())
compare("closed-form", crwn.ClosedForm, model=crwn.ClosedFormNet(units=args.units))
