# What `crwn run` does with no config: 36 rotations of the MNIST sample inside the package.
model: {name: FlyNet, encoder: local}
data: {name: RotationMNIST, sample: true}
