"""Finds the examples on the manual's pages, and runs them in the current folder.

Only a server's address and a benchmark's sizes are changed. A model or data set that an example names is made as a
tiny local folder of that very name, which the product prefers to the hub.
"""

import re
import shlex
import shutil
import zlib
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import mmlu_fast.data
from mmlu_fast.cli import build_parser, main
from mmlu_fast.data import load_questions
from tests.tiny import make_model, saved

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# These are not run. A program that is neither here nor ours fails the test, since it may be a typing error.
OTHER_PROGRAMS = {"pip", "pytest", "python", "git", "cd", "jq", "curl", "unzip", "hf", ".ci/run"}
OTHER_PREFIXES = ("llama-", "bench/")
# Our commands with these flags are only parsed.
NEEDS_MORE_THAN_A_FOLDER = {"--tune": "a GPU", "--revisions": "the hub's branches"}

_TINY_KERNELS = ["--rows", "8", "--width", "32", "--vocabulary", "64"]  # the last of a repeated flag counts
_HUB_NAME = re.compile(r"(?!runs/)[A-Za-z][\w-]*/[\w.-]+")
_LOCAL_SERVER = re.compile(r"http://localhost:\d+/v1")


class Block(NamedTuple):
    page: Path
    line: int
    language: str
    title: str | None  # the name of the file that it shows
    text: str


def blocks_of(page):
    text = page.read_text("utf-8")
    for match in re.finditer(r'^```(\w*)(?: title="(.+)")?\n((?s:.*?))^```$', text, re.M):
        yield Block(page, text.count("\n", 0, match.start(3)), *match.groups())


def shell_commands(text):
    """The words of each command, without variables before it or a redirection after it."""
    for line in text.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        for is_operator, group in groupby(lexer, key=lambda word: word in ("&&", "&", "|", ";")):
            words = [word for word in group if not re.fullmatch(r"[A-Z_]+=.*", word)]
            if words and not is_operator:
                yield words[: words.index(">")] if ">" in words else words


def our_arguments(words):
    """What the command passes to mmlu-fast, itself or through a launcher. None for another program."""
    if words[0] == "mmlu-fast":
        return words[1:]
    if words[0] in ("torchrun", "python") and "mmlu_fast" in words:
        return words[words.index("mmlu_fast") + 1 :]
    assert words[0] in OTHER_PROGRAMS or words[0].startswith(OTHER_PREFIXES), f"unknown program in {words}"
    return None


class Reader:
    """Follows one page from top to bottom, so an example may use what an earlier one made."""

    def __init__(self, llama_folder, tokenizer, server):
        self._llama_folder, self._tokenizer, self._server = llama_folder, tokenizer, server
        self._names = {}
        shutil.copytree(Path(mmlu_fast.data.__file__).parent / "sample", "cais/mmlu")

    def follow(self, block):
        text = _LOCAL_SERVER.sub(self._server.url, block.text)
        if block.title:
            Path(block.title).write_text(text, "utf-8")
        elif block.language == "python":
            for string in re.findall(r'"([^"\s]+)"', text):
                self._provide(string)
            self._server.models = re.findall(r'Server\("[^"]+", "([^"]+)"', text) or ["toy"]
            exec(compile("\n" * block.line + text, block.page, "exec"), self._names)
        elif block.language in ("bash", "sh"):
            for arguments in filter(None, map(our_arguments, shell_commands(text))):
                self._run(arguments)

    def _run(self, arguments):
        if arguments[0] == "lm-eval":
            models = re.findall(r"pretrained=([^,\s]+)", " ".join(arguments))
        else:
            flags = vars(build_parser().parse_args(arguments))
            if not NEEDS_MORE_THAN_A_FOLDER.keys().isdisjoint(arguments):
                return
            models = [flags.get("model"), flags.get("reference"), *flags.get("models", ())]
            if flags.get("kernels"):
                arguments = [*arguments, *_TINY_KERNELS]
            if flags.get("text"):
                self._write_text(flags["text"])
        for model in filter(None, models):
            self._provide(model, is_model=True)
        has_gate = any(word.startswith("--fail-if") for word in arguments)  # which a random model may well fail
        assert main(arguments) in ((0, 1) if has_gate else (0,)), shlex.join(arguments)

    def _provide(self, name, *, is_model=False):
        path = Path(name)
        if name == self._server.url or path.exists():
            return
        if path.suffix in (".txt", ".raw"):
            self._write_text(path)
        elif path.suffix == ".gguf":
            from tests.gguf_files import write_gguf

            path.parent.mkdir(parents=True, exist_ok=True)
            seed = zlib.crc32(name.encode())  # files that are compared must differ
            write_gguf(make_model("llama", seed=seed), self._tokenizer, path)
        elif is_model or _HUB_NAME.fullmatch(name):
            if "t5" in name:
                sizes = {"vocab_size": 700, "d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 1, "num_heads": 2}
                model = make_model("t5", sizes=sizes, auto="AutoModelForSeq2SeqLM", decoder_start_token_id=0)
                saved(model, self._tokenizer, path)
            else:
                shutil.copytree(self._llama_folder, path)

    def _write_text(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(3 * "\n".join(question.text for question in load_questions("sample").questions), "utf-8")
