"""The seconds of a process's first and second evaluation: python -m bench.first_call TOKENIZER"""

import json
import sys

from bench.setting import model_of
from mmlu_fast import evaluate

if __name__ == "__main__":
    model = model_of("8b")
    runs = [evaluate(model, sys.argv[1], data="sample", progress=False) for _ in range(2)]
    assert runs[0].questions == runs[1].questions
    print(json.dumps([run.stats.seconds for run in runs]))
