# Avalanche's own reproduction of replay in one pass: class-incremental Split MNIST, 10 new and 10 old images a step.
strategy: {name: Replay, mem_size: 1000}
model: {name: MLP, width: 512, depth: 1}
data: {name: SplitDigits, scenario: class}
recipe: {optimizer: sgd, lr: 0.1, epochs: 1, batch_size: 10}
published: 92
