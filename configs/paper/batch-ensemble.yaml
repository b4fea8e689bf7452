# The shared weights train on the first task only.
name: batch-ensemble
strategy: {name: BatchEnsemble}
model: {name: BatchEnsembleNet, width: 256}
data: {name: RotationMNIST}
recipe: {optimizer: adam, lr: 0.01, first_task_lr: 0.0001, weight_decay: 0.0001, steps: 1000, batch_size: 128}
published: 89.21
published_deviation: 0.17
