"""Questions from wherever they are kept: sources/ finds the files, formats/ reads them, load.py selects."""

from mmlu_fast.data.load import load_questions
from mmlu_fast.data.options import DataOptions
from mmlu_fast.data.questions import Question, QuestionSet

__all__ = ["DataOptions", "Question", "QuestionSet", "load_questions"]
