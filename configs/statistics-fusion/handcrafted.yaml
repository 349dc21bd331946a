# The paper gives no clip limit for CLAHE; 2 is the usual one.
preprocess: {clahe: 2.0}
head: linear-svm
grid:
  - texture: {features: [{name: statistics, groups: [texture]}]}
    fft: {features: [{name: statistics, groups: [fft]}]}
    wavelet: {features: [{name: statistics, groups: [wavelet]}]}
    glcm: {features: [{name: statistics, groups: [glcm]}]}
    gldm: {features: [{name: statistics, groups: [gldm]}]}
    lbp: {features: [{name: statistics, groups: [lbp]}]}
    handcrafted: {features: [statistics]}
