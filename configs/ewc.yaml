# Avalanche's EWC, without task labels. Choose ewc_lambda for your data with `split: valid`.
strategy: {name: EWC, ewc_lambda: 1.0, mode: online, decay_factor: 1.0}
model: {name: MLP, width: 256}
