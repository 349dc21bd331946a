# Frozen backbones. The paper defines neither its entropy score nor how many features it keeps:
# we take the 1,000 with the most information gain.
select: entropy
head: mlp
grid:
  - inception-v3-lbp-mlp: {features: [inception_v3.tv_in1k, lbp]}
    vgg19-glcm-mlp: {features: [vgg19.tv_in1k, glcm]}
    vgg19-hog-mlp: {features: [vgg19.tv_in1k, hog]}
