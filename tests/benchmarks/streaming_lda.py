"""Avalanche's StreamingLDA on the pixels of class-incremental Split MNIST.

    python tests/benchmarks/streaming_lda.py --data_root data

Its shrinkage acts only in prediction, so one pass serves to choose it on a tenth of the training data.
"""

import argparse

import torch
from avalanche.training.supervised import StreamingLDA

import crwn_avalanche as crwn


def accuracy(strategy, shrinkage, tasks):
    strategy.shrinkage_param, strategy.prev_num_updates = shrinkage, -1
    x = torch.cat([task.inputs(torch.arange(len(task))) for task in tasks]).flatten(1)
    return (strategy.predict(x).argmax(1) == torch.cat([task.targets for task in tasks])).double().mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data_root", required=True)
    torch.set_num_threads(1)
    benchmark = crwn.SplitDigits(dataset_root=parser.parse_args().data_root, validation_size=0.1)
    strategy = StreamingLDA(
        slda_model=torch.nn.Flatten(),
        criterion=torch.nn.CrossEntropyLoss(),
        input_size=784,
        num_classes=10,
        train_mb_size=4096,
        evaluator=None,
    )
    for experience in benchmark.train_stream:
        strategy.train(experience)
    best = max(
        (1e-4, 1e-3, 0.01, 0.1, 0.3, 0.6), key=lambda value: accuracy(strategy, value, benchmark.data.valid)
    )
    print(f"shrinkage {best}: {100 * accuracy(strategy, best, benchmark.data.test):.2f} on test data")


if __name__ == "__main__":
    main()
