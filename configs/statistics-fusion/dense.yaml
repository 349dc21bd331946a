# A frozen backbone under a dense layer. As a head, that layer learns from cached maps, so the
# backbone runs once and not in every epoch.
preprocess: {clahe: 2.0}
head: {name: mlp, hidden: [1000], learning_rate: 5.0e-3, epochs: 30}
grid:
  - vgg16-dense: {features: [{name: vgg16.tv_in1k, pooling: flatten}]}
    resnet50-dense: {features: [{name: resnet50.a1_in1k, pooling: flatten}]}
