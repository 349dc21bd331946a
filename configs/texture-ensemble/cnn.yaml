# The paper's baseline. The training settings are the field's usual ones.
folds: 10
network: texture-cnn
training: {learning_rate: 1.0e-4, monitor: loss}
head: softmax
