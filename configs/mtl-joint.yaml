# One network trained on all tasks at once, without task labels.
strategy: {name: MTL, joint: true}
model: {name: MLP, width: 256}
