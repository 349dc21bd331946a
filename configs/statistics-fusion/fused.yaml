# The paper names no kernel for its kernel PCA; RBF is the usual one.
preprocess: {clahe: 2.0}
head: linear-svm
grid:
  - vgg16-fused:
      features: [{name: vgg16.tv_in1k, pooling: flatten, select: kernel-pca}, statistics]
    resnet50-fused:
      features: [{name: resnet50.a1_in1k, pooling: flatten, select: kernel-pca}, statistics]
