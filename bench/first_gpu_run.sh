#!/usr/bin/env bash
# Takes a bare GPU machine through the benchmarks and the tests in under ten minutes, the most valuable first.
# Each figure is saved as soon as it is measured. A step that fails or runs out of time stops no other.
#
#   bench/first_gpu_run.sh [RESULTS]    default: $OUT, or else runs/gpu
#   bench/first_gpu_run.sh --fetch      beforehand, if that machine has no network: fills .carry/ with what it may lack
#
# STEPS="8b peers" runs only those steps, with no limit but the deadline. DEADLINE_SECONDS changes that from 570.
set -uo pipefail
cd "$(dirname "$0")/.."

# What the package needs to be built and run, apart from the large libraries that a GPU image has.
small_requirements() {
  python - <<'END'
import re, tomllib
with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)
large = {"accelerate", "huggingface_hub", "numpy", "pyarrow", "safetensors", "torch", "transformers", "triton"}
for requirement in project["project"]["dependencies"] + project["build-system"]["requires"]:
    if re.match(r"[\w-]+", requirement)[0] not in large:
        print(requirement)
END
}

fetch() {
  set -e
  local questions=${MMLU_FAST_SHARED:?must name the folder that holds mmlu/, with the real questions in dev/ and test/}
  local download=(python -m pip download --quiet --only-binary :all: --dest .carry/wheels)
  download+=(--python-version "${GPU_PYTHON:-3.12}" --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64)
  rm -rf .carry/wheels .carry/kernel-peers
  mkdir -p .carry/mmlu
  cp -RL "$questions"/mmlu/{dev,test} .carry/mmlu
  chmod -R u+w .carry/mmlu
  "${download[@]}" --requirement <(small_requirements)
  "${download[@]}" --no-deps lm-eval==0.4.13 more-itertools # its `hf` back end needs no more
  # Kept apart, because transformers would take up flash-linear-attention and spend the hybrid's time on tuning it.
  python -m pip install --quiet --no-deps --no-compile --target .carry/kernel-peers \
    cut-cross-entropy==25.1.1 liger-kernel==0.8.7 fla-core==0.6.2
  python -c 'from transformers import AutoTokenizer
AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(".carry/tokenizer")'
  du -sh .carry
}

install() {
  if [ -d .carry/wheels ]; then
    local offline=(python -m pip install --quiet --no-index --find-links .carry/wheels)
    "${offline[@]}" --requirement <(small_requirements) &&
      "${offline[@]}" --no-deps lm-eval more-itertools &&
      "${offline[@]}" --no-build-isolation --no-deps -e .
  else
    python -m pip install --quiet -e ".[test]"
  fi
}
export -f small_requirements install

# Takes a name, the seconds that are budgeted for it, and a command. It may overrun by half, at the later steps' cost.
step() {
  local name=$1 budget=$2 start=$SECONDS outcome="no time left"
  shift 2
  if [[ " ${STEPS:-$name} " != *" $name "* ]]; then return; fi
  local limit=$((deadline - SECONDS))
  if [ -z "${STEPS:-}" ] && ((limit > budget * 3 / 2)); then limit=$((budget * 3 / 2)); fi
  if ((limit >= 5)); then
    echo "== $name" >>"$results/log.txt"
    # When it is interrupted, pytest still reports the failures so far, and where it was.
    timeout --signal INT --kill-after 5 "$limit" "$@" >>"$results/log.txt" 2>&1
    case $? in 0) outcome=passed ;; 124 | 137) outcome="out of time" ;; *) outcome=FAILED ;; esac
  fi
  if [ "$outcome" != passed ]; then failed=1; fi
  printf '%-8s %4d s of %3d  %s\n' "$name" $((SECONDS - start)) "$budget" "$outcome" | tee -a "$results/summary.txt"
}

# Takes a name, its budget, and what pytest is to select.
benchmark() {
  step "$1" "$2" "${run_module[@]}" pytest -q --capture no --save "$results/gpu-$1.json" "${@:3}"
}

if [ "${1:-}" = --fetch ]; then
  fetch
  exit
fi

results=${1:-${OUT:-runs/gpu}}
deadline=${DEADLINE_SECONDS:-570}
failed=0
mkdir -p "$results"
export PYTHONUNBUFFERED=1
if [ -d .carry/mmlu ]; then export MMLU_FAST_SHARED=${MMLU_FAST_SHARED:-$PWD/.carry}; fi
if [ -d .carry/tokenizer ]; then export MMLU_FAST_BENCH_TOKENIZER=$PWD/.carry/tokenizer HF_HUB_OFFLINE=1; fi
run_module=(python -m ${MMLU_FAST_SIMULATED_GPU:+tests.simulated_gpu})
workers=$(($(nproc) < 12 ? $(nproc) : 12))

# The budgets come to 570 s. docs/contributing.md gives the sum behind each.
step install 40 bash -c install
benchmark 8b 130 "bench/test_evaluate.py::test_whole_test[8b]"
benchmark peers 65 bench/test_evaluate.py::test_peers_on_a_sample
benchmark experts 80 "bench/test_evaluate.py::test_whole_test[experts]"
benchmark hybrid 95 "bench/test_evaluate.py::test_whole_test[hybrid]"
step doctor 40 "${run_module[@]}" mmlu_fast doctor ${MMLU_FAST_BENCH_TINY:+--shape tiny}
PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}.carry/kernel-peers benchmark kernels 60 --benchmark-max-time 0.1 \
  bench/test_{grouped_experts,head,tree_attention,gated_delta_rule,dequantise}.py -k "not 64 and not 16384"
step tests 60 python -m pytest -v -n "$workers" tests/gpu/test_cuda_paths.py tests/kernels
exit $failed
