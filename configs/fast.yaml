# Handcrafted features only: no download, and no backbone to run.
preprocess: {frame: true}
augment: {scanner_copies: 128}
features:
  - {name: scattering, size: 168, regions: 6}
  - {name: lbp, size: 168, radius: 2, regions: 6, fusion_weight: 0.4}
head: ridge
