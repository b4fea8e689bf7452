# FlyNet with 10 units for each pixel.
name: flynet-10d
strategy: {name: CRWN}
model: {name: FlyNet, expansion: 10}
data: {name: RotationMNIST}
recipe: {optimizer: rmsprop, lr: 0.01, steps: 1000, batch_size: 128}
published: 94.18
published_deviation: 0.02
