# The paper does not say whether the backbone is trained. Here it is frozen.
features: [resnet50.a1_in1k]
head: svm
