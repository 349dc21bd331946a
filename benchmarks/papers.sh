#!/usr/bin/env bash
# Measure the papers' models, as docs/papers.md reports them.
# Usage: papers.sh RADIOGRAPHY OUT [JOB...]. RADIOGRAPHY has the directories COVID, Normal and
# Viral Pneumonia. Networks use small sizes and few epochs, so that two cores suffice.
set -euo pipefail
data=$1 out=$2
shift 2

run_job() {
    local job=$1
    shift
    if [[ ${#jobs[@]} == 0 || " ${jobs[*]} " == *" $job "* ]]; then
        time xrayfuse compare "$data" --out "$out/$job" "$@"
    fi
}
jobs=("$@")

run_job handefu-handcrafted --recipes 'handefu/lbp-*,handefu/hog-*,handefu/gabor-*'
run_job handefu-frozen --recipes handefu/resnet50-svm,handefu/inception-v3-lbp-mlp
run_job handefu-dense --recipes 'handefu/*-dense'
run_job handefu-cnn --recipes 'handefu/*-cnn' --size 64 --trainer.max_epochs 15
run_job handefu-backbones --recipes handefu/densenet121,handefu/resnet50,handefu/inception-v3 \
    --size 96 --trainer.max_epochs 4

run_job statistics-fusion --recipes statistics-fusion

run_job light-cnn --recipes light-cnn --data.positive COVID \
    --size 48 --trainer.max_epochs 2 --training.learning_rate 3e-4

run_job texture-lbp --recipes 'texture-ensemble/lbp-*' --data.positive COVID
run_job texture-grid --recipes 'texture-ensemble/*-knn-*,texture-ensemble/*-nn-*' \
    --data.positive COVID --folds null
run_job texture-crop --data.positive COVID --folds null --preprocess.lungs crop \
    --recipes 'texture-ensemble/lbp-*,texture-ensemble/hog-*,texture-ensemble/surf-*'
run_job texture-cnn --recipes texture-ensemble/cnn --data.positive COVID \
    --folds null --size 64 --trainer.max_epochs 10
