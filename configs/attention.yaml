# Learns where to look among DINOv2's patches, then fuses that with texture and frozen features.
preprocess: {frame: true}
augment: {scanner_copies: 128}
features:
  - {name: scattering, regions: 6, fusion_weight: 0.4}
  - {name: vit_small_patch14_dinov2.lvd142m, size: 224, layers: [3, 5, 7], pooling: avgstd, grid: 3}
network: {name: attention, fusion_weight: 0.2}
training: {learning_rate: 2.0e-3, weight_decay: 0.2, balance: false}
trainer: {max_epochs: 8}
head: svm
