# No weights, no GPU: gpucopy evaluate --config fast --train A --heldout B --generated C
# It finds noisy, blurred, compressed, mirrored and shifted copies, but not cropped ones.
backbone: pixels
audit_train: false
