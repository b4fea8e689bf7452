# Avalanche's Replay, without task labels: 3,600 stored images are 100 for each of the 36 tasks.
strategy: {name: Replay, mem_size: 3600}
model: {name: MLP, width: 256}
