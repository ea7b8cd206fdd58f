# A release audit. Copy it, fill in the paths, and run: gpucopy evaluate --config my-audit.yaml
train: data/train
heldout: data/test
generated: samples
backbone: dinov2-small
quality: true
out: gpucopy-evaluate
