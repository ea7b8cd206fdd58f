# Meehan et al.'s MNIST experiments, in 64 principal components of the pixels.
title: KDE and VAEs on MNIST
train: torchvision:MNIST:train
heldout: torchvision:MNIST:test
num_samples: 3000
backbone: pixels
cells: 50
generators:
  - {name: KDE, kind: kde, sweep: {sigma: [0.01, 0.05, 0.1, 0.16, 0.25, 0.5, 1]}}
  - {name: VAE, kind: vae, args: {epochs: 8}, sweep: {latent: [2, 5, 10, 20, 50]}}
metrics: [ct, cell_z, copy_rate, binning, two_sample_nn, likelihood_gap]
plots: [ct, cell_z, copy_rate, bins_differing, nn_accuracy_generated, likelihood_gap]
mark_maximum: heldout_likelihood
when_quick:
  train: tiles:16
  train_size: 1000
  heldout_size: 500
  num_samples: 500
  cells: 5
  seeds: 2
  generators:
    - {name: KDE, kind: kde, sweep: {sigma: [0.001, 0.5]}}
    - {name: VAE, kind: vae, args: {epochs: 2}, sweep: {latent: [2, 8]}}
