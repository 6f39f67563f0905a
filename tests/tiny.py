"""Tiny random models and tokenizers, and each model's own unbatched answers to compare with."""

import copy
import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from mmlu_fast.data import load_questions
from mmlu_fast.prompts.protocols import PROTOCOLS

VOCABULARY = 700
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2048,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
QUICK = {"data": "sample", "subjects": ["anatomy", "astronomy"], "limit": 4, "shots": 2, "progress": False}
CHAT = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)


def make_tokenizer(kind="bytes", template="<s> $A", size=VOCABULARY):
    """Trained on the sample. `pieces` merges across spaces and marks a text's start, as SentencePiece does."""
    data, protocol = load_questions("sample"), PROTOCOLS["lm-eval"]
    texts = [protocol.prompt(q, [protocol.turn(shot) for shot in data.examples[q.subject]]) for q in data.questions]
    special = ["<pad>", "<s>", "</s>", "<unk>"]
    if kind == "bytes":
        inner = Tokenizer(models.BPE())
        inner.pre_tokenizer, inner.decoder = (
            pre_tokenizers.ByteLevel(add_prefix_space=False),
            decoders.ByteLevel(),
        )
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=special, initial_alphabet=alphabet)
    elif kind == "pieces":
        inner = Tokenizer(models.BPE(unk_token="<unk>"))
        inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=special, max_token_length=5)
    else:
        inner = Tokenizer(models.Unigram())
        inner.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(vocab_size=size, special_tokens=special, unk_token="<unk>")
    trainer.show_progress = False
    inner.train_from_iterator(texts, trainer)
    inner.post_processor = processors.TemplateProcessing(single=template, special_tokens=[("<s>", 1), ("</s>", 2)])
    names = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), special, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=CHAT, **names)


def make_model(model_type, *, seed=0, sizes=SIZES, auto="AutoModelForCausalLM", **settings):
    """Weights are large enough that attention is sharp and every norm and bias matters."""
    settings = {name: value for name, value in (sizes | settings).items() if value is not ...}
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))  # a config edits them
    torch.manual_seed(seed)
    model = getattr(transformers, auto).from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(
                torch.randn_like(parameter), alpha=0.2 if parameter.ndim == 1 else parameter.shape[-1] ** -0.5
            )
        for module in model.modules():
            if hasattr(module, "layer_scalar"):  # Gemma 4's, which starts at 1
                module.layer_scalar.uniform_(0.3, 0.9)
            # It does not scale attention's scores either. Large heads would magnify rounding twentyfold.
            if getattr(module, "scaling", None) == 1 and getattr(module, "k_norm", None):
                module.k_norm.weight.mul_((8 / module.head_dim) ** 0.5)
    return model


def saved(model, tokenizer, folder, **options):
    model.save_pretrained(folder, **options)
    tokenizer.save_pretrained(folder)
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@torch.no_grad()
def own_logprob(model, tokenizer, context, continuation, max_length=2048):
    """lm-eval's rule, written out: one pair, tokenised whole, through the model's own forward."""
    continuation, context = context[len(context.rstrip()) :] + continuation, context.rstrip()
    special = not context.startswith(tokenizer.bos_token)
    before = tokenizer.encode(context, add_special_tokens=special)
    if model.config.is_encoder_decoder:
        scored = tokenizer.encode(continuation, add_special_tokens=False)
        inputs = {"input_ids": before[-max_length:], "labels": scored}
    else:
        scored = tokenizer.encode(context + continuation, add_special_tokens=special)[len(before) :]
        inputs = {"input_ids": (before + scored)[-(max_length + 1) : -1]}
    logits = model(**{name: torch.tensor([ids], device=model.device) for name, ids in inputs.items()}).logits
    table = logits[0, -len(scored) :].float().log_softmax(-1)
    return table[range(len(scored)), scored].sum().item(), table.argmax(-1).tolist() == scored


class Remembering:
    """Runs each distinct input once: a prompt's four letters feed a decoder the same tokens."""

    def __init__(self, model):
        self.model, self.config, self.device, self.outputs = model, model.config, model.device, {}

    def __call__(self, **inputs):
        if (key := repr([ids.tolist() for ids in inputs.values()])) not in self.outputs:
            self.outputs[key] = self.model(**inputs)
        return self.outputs[key]


def own_logprobs(model, tokenizer, protocol="lm-eval", max_length=2048, **settings):
    """[questions, choices] for the prompts of QUICK, changed by `settings`."""
    settings, protocol = QUICK | settings, PROTOCOLS[protocol]
    data = load_questions(settings["data"], subjects=settings["subjects"], limit=settings["limit"])
    rows = []
    for question in data.questions:
        shots = data.examples[question.subject][: settings["shots"]]
        prompt = protocol.prompt(question, [protocol.turn(shot) for shot in shots])
        remembering = Remembering(model)
        endings = [f" {label}" for label in protocol.labels(question)]
        rows.append([own_logprob(remembering, tokenizer, prompt, ending, max_length)[0] for ending in endings])
    return torch.tensor(rows)


def logprobs_of(result):
    return torch.tensor([question.logprobs for question in result.questions])


def probs_of(result):
    return torch.tensor([question.probs for question in result.questions])


def assert_scores(result, expected, tolerance=1e-4):
    torch.testing.assert_close(logprobs_of(result), expected, atol=tolerance, rtol=0)
    torch.testing.assert_close(probs_of(result), expected.softmax(1), atol=tolerance, rtol=0)
