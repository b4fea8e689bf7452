# Tao et al. (2020): 60 classes with all their images, and then sessions of 5 classes with 5 images each.
first_task: 60
increment: 5
shots: 5
measures: [final_accuracy, base_accuracy, novel_accuracy, harmonic_accuracy]
