# Avalanche's own reproduction of EWC: domain-incremental Permuted MNIST.
strategy: {name: EWC, ewc_lambda: 1.0}
model: {name: MLP, width: 512, depth: 1}
data: {name: PermutedMNIST, n_experiences: 10, scenario: domain}
recipe: {optimizer: sgd, lr: 0.001, epochs: 10, batch_size: 256}
evaluate: current
published: 83
