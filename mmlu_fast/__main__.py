import sys

from mmlu_fast.cli import main

sys.exit(main())
