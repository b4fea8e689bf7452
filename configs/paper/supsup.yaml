# A learned mask for each task, with the task label given.
name: supsup
strategy: {name: SupSup}
model: {name: SupSupNet, width: 256}
data: {name: RotationMNIST}
recipe: {optimizer: rmsprop, lr: 0.0001, steps: 1000, batch_size: 128}
published: 94.22
published_deviation: 0.03
