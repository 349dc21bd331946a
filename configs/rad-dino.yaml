# A frozen X-ray encoder. It needs the hf extra and 350 MB of weights, and has not been measured.
# As in its model card: the shorter side is resized to 518 pixels, and the centre is cropped.
preprocess: {center_crop: true, interpolation: bicubic}
augment: {scanner_copies: 128}
features:
  - {name: scattering, regions: 6, fusion_weight: 0.15}
  - {name: "hf:microsoft/rad-dino", layers: [8, 11], pooling: avgstd, grid: 2}
head: ridge
