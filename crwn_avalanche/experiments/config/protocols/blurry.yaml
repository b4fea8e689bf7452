# Si-Blurry (Moon et al., 2023): online, with three steps on each batch of 64.
n_experiences: 5
order_seed: seed
blurry: 0.1
disjoint: 0.5
online: true
evaluate_every: 1000
recipe: {batch_size: 64, epochs: 3}
measures: [anytime_accuracy, final_accuracy]
