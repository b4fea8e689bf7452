# Avalanche's own reproduction of Synaptic Intelligence: task-incremental Split MNIST.
strategy: {name: SynapticIntelligence, si_lambda: 1.0, eps: 0.1}
model: {name: MLP, width: 256, depth: 2}
data: {name: SplitDigits, scenario: task}
recipe: {optimizer: adam, lr: 0.001, epochs: 10, batch_size: 64}
published: 97
