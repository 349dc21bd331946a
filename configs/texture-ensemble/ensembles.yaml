# The paper tests COVID against the rest: give --data.positive. For its images cropped to the
# lungs, add --preprocess.lungs crop.
# Open in the paper: what is redundant (here, a correlation above 0.9) and the number of SURF
# keypoints. Its networks train by Levenberg–Marquardt, ours by L-BFGS.
folds: 10
select: {name: fisher, count: 500}
grid:
  - hog: {features: [{name: hog, size: 512}]}
    surf: {features: [&surf {name: surf, keypoints: 488}]}
    lbp: {features: [&lbp {name: lbp, size: 512, neighbours: 20, regions: 10, rotation_invariant: true}]}
    gabor: {features: [gabor-map]}
    gabor+lbp: {features: [gabor-map, *lbp]}
    surf+lbp: {features: [*surf, *lbp]}
    gabor+surf: {features: [gabor-map, *surf]}
    gabor+surf+lbp: {features: [gabor-map, *surf, *lbp]}
  - knn-bagging: {head: {name: bagging, base: &knn {name: knn, k: 3}}}
    knn-subspaces: {head: {name: subspaces, base: *knn}}
    knn-adaboost: {head: {name: adaboost, base: *knn}}
    knn-arc-x4: {head: {name: arc-x4, p: share, base: *knn}}
    nn-bagging: {head: {name: bagging, base: &nn {name: nn, hidden: [5], epochs: 100}}}
    nn-subspaces: {head: {name: subspaces, base: *nn}}
    nn-adaboost: {head: {name: adaboost, base: *nn}}
    nn-arc-x4: {head: {name: arc-x4, p: share, base: *nn}}
