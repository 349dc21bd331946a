# The paper's lung segmenter is replaced by ours. It gives no batch size or settings for its heads.
preprocess: {lungs: mask, normalize: minmax}
augment: {tenfold: true}
network: light-cnn
training: {learning_rate: 1.0e-5, schedule: constant, batch_size: 16, patience: 50, monitor: loss}
trainer: {max_epochs: 50}
grid:
  - softmax: {head: softmax}
    xgboost: {head: xgboost}
    random-forest: {head: random-forest}
    lightgbm: {head: lightgbm}
    catboost: {head: catboost}
