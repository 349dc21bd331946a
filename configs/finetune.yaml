# The model of `default`, with half of DINOv2's weight in the fusion given to a fine-tuned copy.
# The frozen half keeps the scores at other hospitals. Training is undone unless it clearly helps.
preprocess: {frame: true}
# The fitted output layer is sensitive to its input, so patch dropout and strong changes of tone hurt.
augment: {scanner_copies: 128, brightness: 0.025, contrast: 0.05}
features:
  - {name: scattering, size: 168, wavelength: 8, scales: 3, regions: 6, fusion_weight: 0.6}
  - {name: vit_small_patch14_dinov2.lvd142m, size: 168, layers: [3, 4, 5], pooling: gaussian, grid: 3}
network: {name: vit_small_patch14_dinov2.lvd142m, size: 168, layers: [3, 4, 5], pooling: gaussian, grid: 3}
training:
  learning_rate: 3.0e-4
  weight_decay: 0.05
  balance: false
  frozen_blocks: 3
  ema_decay: 0.99
trainer: {max_epochs: 3}
head: {name: ridge, interactions: 32}
