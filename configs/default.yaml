# Texture and three layers of a frozen DINOv2, fused by ridge regression. Downloads 88 MB once.
preprocess: {frame: true}
augment: {scanner_copies: 128}
features:
  - {name: scattering, size: 168, wavelength: 8, scales: 3, regions: 6, fusion_weight: 0.3}
  - {name: vit_small_patch14_dinov2.lvd142m, size: 168, layers: [3, 4, 5], pooling: gaussian, grid: 3}
head: {name: ridge, interactions: 32}
