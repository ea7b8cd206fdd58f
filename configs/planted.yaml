# Training images planted among unseen ones, and sets that are narrow but hold no copies.
# Add `among: samples.npz` to a planted generator's args to plant among a model's samples instead.
title: Planted copies on CIFAR-10
train: torchvision:CIFAR10:train
heldout: torchvision:CIFAR10:test
train_size: 10000
unseen_size: 1500
heldout_size: 1500
num_samples: 1000
generators:
  - name: planted
    kind: planted
    sweep:
      share: [0, 0.05, 0.1, 0.2, 0.4]
      distortion: [exact, noise 4]
  - {name: unseen, kind: unseen}
  - {name: most typical fifth, kind: unseen, args: {kind: typical}}
  - {name: one class, kind: unseen, args: {kind: one class}}
  - {name: blurred, kind: unseen, args: {distortion: blur 1}}
  - {name: blended to class mean, kind: unseen, args: {kind: blended}}
  - {name: ten repeated, kind: unseen, args: {kind: ten repeated}}
metrics: [copy_rate, ct, frechet_distance, precision_recall, nearest_ratio, auth_pct]
plots: [copy_rate, frechet_distance, ct, precision, nearest_ratio, auth_pct]
when_quick:
  train: tiles:20
  train_size: 1500
  heldout_size: 700
  num_samples: 500
  backbone: pixels
  seeds: 1
  metrics: [copy_rate, ct, nearest_ratio, auth_pct]
  generators:
    - {name: planted, kind: planted, sweep: {share: [0, 0.2], distortion: [exact, mirrored]}}
    - {name: most typical fifth, kind: unseen, args: {kind: typical}}
    - {name: one class, kind: unseen, args: {kind: one class}}
    - {name: blended to class mean, kind: unseen, args: {kind: blended}}
