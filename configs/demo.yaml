# What `xrayfuse demo` runs: a small CNN, fused with texture and gradients.
features:
  - {name: lbp, size: 128, regions: 4}
  - {name: hog, size: 64}
network: {name: cnn, size: 64, filters: [16, 32, 64], global_pooling: max}
training: {learning_rate: 5.0e-3, batch_size: 16}
trainer: {max_epochs: 15}
head: svm
