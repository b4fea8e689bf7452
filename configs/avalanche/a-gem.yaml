# Avalanche's own reproduction of A-GEM: domain-incremental Permuted MNIST.
strategy: {name: AGEM, patterns_per_exp: 250, sample_size: 256}
model: {name: MLP, width: 256, depth: 2}
data: {name: PermutedMNIST, n_experiences: 17, scenario: domain}
recipe: {optimizer: sgd, lr: 0.1, epochs: 1, batch_size: 10}
evaluate: current
published: 81
