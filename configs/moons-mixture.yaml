# Copying and underfitting at once, after Bhattacharjee et al.: they cancel in C_T, but not in the copy rate.
title: A copying mixture on two moons
train: moons:0.1
train_size: 2000
heldout_size: 2000
num_samples: 400000  # the paper's algorithm splits them into its two draws
cells: 5
generators:
  - {name: mixture, kind: moons_mixture, sweep: {rho: [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6]}}
metrics: [copy_rate, data_copy_detect, ct]
plots: [copy_rate, data_copy_detect, ct]
when_quick:
  seeds: 2
  num_samples: 20000
  generators: [{name: mixture, kind: moons_mixture, sweep: {rho: [0, 0.35]}}]
