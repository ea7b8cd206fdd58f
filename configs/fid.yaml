# Adds FID and KID as torch-fidelity computes them.
backbone: inception
precision: float32
quality: true
