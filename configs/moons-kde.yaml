# Meehan et al.'s first experiment: gpucopy benchmark --config moons-kde
title: Gaussian KDE on two moons
train: moons:0.2
train_size: 2000
heldout_size: 1000
num_samples: 1000
cells: 5
seeds: 10
generators:
  - name: KDE
    kind: kde
    sweep:
      sigma: [0.001, 0.002, 0.005, 0.01, 0.02, 0.035, 0.05, 0.065, 0.08, 0.1, 0.15, 0.25, 0.5, 1, 3, 10]
metrics: [ct, copy_rate, frechet_distance, binning, precision_recall_curve, precision_recall, two_sample_nn,
          relative_mmd, likelihood_gap]
plots: [ct, copy_rate, frechet_distance, bins_differing, prd_precision, precision, nn_accuracy_generated, mmd_z,
        likelihood_gap]
mark_maximum: heldout_likelihood
when_quick:
  seeds: 2
  generators: [{name: KDE, kind: kde, sweep: {sigma: [0.001, 0.065, 1]}}]
