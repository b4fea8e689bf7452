# FlyNet with 40 units for each pixel.
name: flynet-40d
strategy: {name: CRWN}
model: {name: FlyNet, expansion: 40}
data: {name: RotationMNIST}
recipe: {optimizer: rmsprop, lr: 0.01, steps: 1000, batch_size: 128}
published: 94.84
published_deviation: 0.10
