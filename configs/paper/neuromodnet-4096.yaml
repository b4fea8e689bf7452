# NeuroModNet with two hidden layers of 4096 units.
name: neuromodnet-4096
strategy: {name: CRWN}
model: {name: NeuroModNet, width: 4096}
data: {name: RotationMNIST}
recipe: {optimizer: rmsprop, lr: 0.01, steps: 1000, batch_size: 128}
published: 95.49
published_deviation: 0.06
