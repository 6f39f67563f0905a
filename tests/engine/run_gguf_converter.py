"""`python -m tests.engine.run_gguf_converter SOURCE FOLDER...` writes FOLDER.gguf with the converter in SOURCE.

It runs apart from the tests, because llama.cpp's converter needs the gguf package that lies beside it.
"""

import sys
from importlib import import_module
from pathlib import Path


def main(source, *folders):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    gguf, conversion, base = map(import_module, ("gguf", "conversion", "conversion.base"))
    base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"  # it knows only published tokenizers, by their hashes
    for folder in map(Path, folders):
        settings = base.ModelBase.load_hparams(folder, False)
        converter = conversion.get_model_class(base.get_model_architecture(settings, base.ModelType.TEXT))
        converter.set_vocab = base.TextModel._set_vocab_gpt2
        converter.no_mtp = True
        converter(folder, gguf.LlamaFileType.ALL_F32, Path(f"{folder}.gguf"), eager=True).write()


if __name__ == "__main__":
    main(*sys.argv[1:])
