# The backbone and C_T settings behind most published figures (Stein et al. 2023).
backbone: dinov2-large
precision: float32
cells: 3
pca_dim: 64
quality: true
