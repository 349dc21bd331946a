# The paper gives no settings for its heads. Ours: 5 neighbours, one hidden layer of 16 units,
# and an RBF SVM that is tuned on the training side.
grid:
  - lbp: {features: [lbp]}
    hog: {features: [hog]}
    gabor: {features: [gabor]}
  - knn: {head: knn}
    nb: {head: naive-bayes}
    nn: {head: nn}
    svm: {head: svm}
