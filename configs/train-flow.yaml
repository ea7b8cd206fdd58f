# python scripts/train_flow.py fit --config configs/train-flow.yaml
seed_everything: 0
data:
  source: torchvision:MNIST:train
  count: 300
trainer:
  max_epochs: 24
  default_root_dir: runs/flow
  callbacks:
    - class_path: pytorch_lightning.callbacks.ModelCheckpoint
      init_args: {save_top_k: -1}
    - class_path: gpucopy.MemorizationCallback
      init_args:
        sample: sample  # the model's method
        heldout: torchvision:MNIST:test
        num_samples: 1000
        backbone: pixels
