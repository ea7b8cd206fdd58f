# How often each test detects copying: the mean of a `_detects` value is its power, or at share 0 its false alarms.
title: Power against copied share and sample size
train: torchvision:CIFAR10:train
heldout: torchvision:CIFAR10:test
train_size: 20000
heldout_size: 5000
backbone: pixels
seeds: 20
generators:
  - name: noisy copies
    kind: planted
    args: {distortion: noise 4}
    sweep:
      share: [0, 0.01, 0.02, 0.05, 0.1]
      num_samples: [100, 500, 2000]
metrics: [copy_rate, ct, two_sample_nn, relative_mmd]
plots: [copy_rate_detects, ct_detects, nn_detects, mmd_detects]
when_quick:
  train: tiles:20
  train_size: 1500
  heldout_size: 700
  seeds: 2
  generators:
    - {name: noisy copies, kind: planted, args: {distortion: noise 1}, sweep: {share: [0, 0.3], num_samples: [200]}}
