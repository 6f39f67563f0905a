#!/usr/bin/env bash
# Takes a bare GPU machine through the tests and the headline benchmarks in under ten minutes, most important first.
# Each step saves its log, and a benchmark its JSON, as it ends; a step that fails or runs out of time stops nothing.
#
#   bench/first_gpu_run.sh [RESULTS]    default: $OUT, or else runs/gpu
#   bench/first_gpu_run.sh --fetch      beforehand, if that machine has no network: fills .carry/ with what it may lack
set -uo pipefail
cd "$(dirname "$0")/.."
export SMALL_PACKAGES="charset-normalizer greenlet pydantic tabulate" # dependencies that a GPU image may lack

if [ "${1:-}" = --fetch ]; then
  python -m pip download --quiet --no-deps --dest .carry/wheels lm-eval==0.4.13 more-itertools || exit
  python -m pip download --quiet --only-binary :all: --python-version "${GPU_PYTHON:-3.12}" --dest .carry/wheels \
    $SMALL_PACKAGES || exit
  python -c 'import transformers as t
t.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(".carry/tokenizer")'
  exit
fi

results=${1:-${OUT:-runs/gpu}}
deadline=${DEADLINE_SECONDS:-570}
failed=0
mkdir -p "$results"
: >"$results/summary.txt"
if [ -d .carry/tokenizer ]; then export MMLU_FAST_BENCH_TOKENIZER=$PWD/.carry/tokenizer HF_HUB_OFFLINE=1; fi

step() { # a name, its most seconds, and a command
  local name=$1 most=$2 start=$SECONDS outcome=skipped
  shift 2
  if ((deadline - SECONDS < most)); then most=$((deadline - SECONDS)); fi
  if ((most >= 5)); then
    echo "== $name" >>"$results/log.txt"
    timeout --kill-after 5 "$most" "$@" >>"$results/log.txt" 2>&1
    case $? in 0) outcome=passed ;; 124 | 137) outcome="out of time" ;; *) outcome=FAILED ;; esac
  fi
  if [ "$outcome" != passed ]; then failed=1; fi
  printf '%-12s %4d s  %s\n' "$name" $((SECONDS - start)) "$outcome" | tee -a "$results/summary.txt"
}

benchmark() { # a name, its most seconds, and what pytest is to select
  step "$1" "$2" python -m pytest -q --benchmark-json "$results/gpu-$1.json" "${@:3}"
  if [ ! -s "$results/gpu-$1.json" ]; then rm -f "$results/gpu-$1.json"; fi
}

install() {
  if [ -d .carry/wheels ]; then
    python -m pip install --quiet --no-index --find-links .carry/wheels $SMALL_PACKAGES &&
      python -m pip install --quiet --no-index --find-links .carry/wheels --no-deps lm-eval more-itertools &&
      python -m pip install --quiet --no-build-isolation --no-deps -e .
  else
    python -m pip install --quiet -e ".[test]"
  fi
}
export -f install

tests=(python -m pytest -q -n "$(($(nproc) < 8 ? $(nproc) : 8))")
step install 120 bash -c install
step doctor 60 python -m mmlu_fast doctor ${MMLU_FAST_BENCH_TINY:+--shape tiny}
step tests 120 "${tests[@]}" tests/gpu/test_cuda_paths.py tests/engine/test_{conformance,invariance}.py
benchmark 8b 240 "bench/test_evaluate.py::test_whole_test[8b]"
step kernel-tests 80 "${tests[@]}" tests/kernels
benchmark 1b 100 "bench/test_evaluate.py::test_whole_test[1b]"
benchmark kernels 90 bench/test_{head,layer_kernels,tree_attention}.py --benchmark-max-time 0.2
benchmark streaming 200 "bench/test_streaming.py::test_streaming[8b-None-2GiB-None]"
exit $failed
