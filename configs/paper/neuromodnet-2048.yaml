# NeuroModNet with two hidden layers of 2048 units.
name: neuromodnet-2048
strategy: {name: CRWN}
model: {name: NeuroModNet, width: 2048}
data: {name: RotationMNIST}
recipe: {optimizer: rmsprop, lr: 0.01, steps: 1000, batch_size: 128}
published: 94.62
published_deviation: 0.08
