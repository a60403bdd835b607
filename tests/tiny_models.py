"""Tiny, randomly initialised Hugging Face models and data for them, made without a download."""

import json
from pathlib import Path

import pandas as pd
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def make_tokenizer(template):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate(["</s>", *alphabet])}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.chat_template = template
    return tokenizer


def make_model(kind, folder, seed=0, dtype=torch.float32, **changes):
    # Only Llama has a chat template, and none has a pad token.
    tokenizer = make_tokenizer(TEMPLATE if kind == "llama" else None)
    shape = dict(
        vocab_size=257,
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=160,
        bos_token_id=0,
        eos_token_id=0,
    )
    own = {
        "llama": dict(intermediate_size=24, num_key_value_heads=2, tie_word_embeddings=True),
        "gpt2": {},
        "opt": dict(ffn_dim=24, word_embed_proj_dim=16, pad_token_id=0),
        "roberta": dict(intermediate_size=24, pad_token_id=0),
    }
    config = transformers.AutoConfig.for_model(kind, **{**shape, **own[kind], **changes})
    torch.manual_seed(seed)
    auto = transformers.AutoModel if kind == "roberta" else transformers.AutoModelForCausalLM
    auto.from_config(config).to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(Path(folder).resolve())


def write_records(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def write_sums(path="sums.jsonl", count=11):
    """Prompts and responses of ragged lengths."""
    records = [
        {"question": f"{n}+{n}" + "?" * (n % 3), "answer": "so " * (n % 4) + f"#### {2 * n}"}
        for n in range(count)
    ]
    return write_records(path, records)


def labelled_tokens(model, data):
    """Each record of `write_sums` under `TEMPLATE`, as the arguments of transformers' own loss."""
    tokenizer, examples = transformers.AutoTokenizer.from_pretrained(model), []
    for record in map(json.loads, Path(data).read_text().splitlines()):
        prompt = tokenizer(f"<user>{record['question']}</s>\n<assistant>")["input_ids"]
        answer = tokenizer(record["answer"] + "</s>")["input_ids"]
        labels = [-100] * len(prompt) + answer
        examples.append((torch.tensor([prompt + answer]), torch.tensor([labels])))
    return examples


def write_text(path="text.txt", words=("the cat", "a dog", "sat on", "ran to"), lines=120):
    text = "".join(
        f"{words[n % len(words)]} {words[n * n % 7 % len(words)]}.\n" for n in range(lines)
    )
    Path(path).write_text(text)
    return str(path)


WORDS = {"NA": "plain", "=bad": "awful", "good": "lovely"}


def write_reviews(labels=WORDS, count=60):
    rows = [
        (f"a {word} film" + " indeed" * (n % 4), label)
        for n in range(count // len(labels))
        for label, word in labels.items()
    ]
    pd.DataFrame(rows, columns=["Review", "verdict"]).to_csv("reviews.csv", index=False)
    return "reviews.csv"
