# Avalanche's Naive: one network, fine-tuned on task after task without task labels.
strategy: {name: Naive}
model: {name: MLP, width: 256}
