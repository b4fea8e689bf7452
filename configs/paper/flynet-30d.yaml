# FlyNet with 30 units for each pixel.
name: flynet-30d
strategy: {name: CRWN}
model: {name: FlyNet, expansion: 30}
data: {name: RotationMNIST}
recipe: {optimizer: rmsprop, lr: 0.01, steps: 1000, batch_size: 128}
published: 94.90
published_deviation: 0.13
