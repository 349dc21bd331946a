# The paper gives the widths of shallow-dense and the outline of deep-cnn. The other widths, the
# ImageNet start of the backbones and the training settings are the field's usual ones.
head: softmax
training: {learning_rate: 3.0e-4, layer_decay: 1, frozen_batch_norm: false, monitor: loss}
trainer: {max_epochs: 30}
grid:
  - shallow-dense: {network: shallow-dense}
    deep-dense: {network: deep-dense}
    shallow-cnn: {network: shallow-cnn}
    deep-cnn: {network: deep-cnn}
    alexnet: {network: alexnet, training: {learning_rate: 1.0e-4}}
    vgg16: {network: vgg16.tv_in1k, training: {learning_rate: 1.0e-4}}
    vgg19: {network: vgg19.tv_in1k, training: {learning_rate: 1.0e-4}}
    resnet50: {network: resnet50.a1_in1k}
    inception-v3: {network: inception_v3.tv_in1k}
    xception: {network: legacy_xception.tf_in1k}
    densenet121: {network: densenet121.tv_in1k}
