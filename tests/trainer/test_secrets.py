"""No password, token or signed link reaches a run's files, its loggers or the console."""

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from safetensors import safe_open

import trainer
from harness import on_ranks
from tiny import Config, Tiny
from trainer.redaction import hide_in_command, hide_in_value, hide_secrets, is_secret


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at https://me:pw@host/a.csv.", "at https://HIDDEN@host/a.csv."),
        ("redis://:123/x@host", "redis://HIDDEN@host"),
        ("ftp://me:it's@host/a", "ftp://HIDDEN@host/a"),
        ("https://token@host/x", "https://HIDDEN@host/x"),
        ("postgresql://me:p@s/s@db/x", "postgresql://HIDDEN@db/x"),
        ("'https://h/a?sv=1&sig=x%2B' b", "'https://h/a?HIDDEN' b"),
        ("(https://h/a?anything). b", "(https://h/a?HIDDEN). b"),
        ("https://h/a#access=1", "https://h/a?HIDDEN"),
        ("https://h:8080/@me/a.csv", None),
        ("hf://datasets/a/b@main/c", None),
        ("s3://bucket/part-?.csv", None),
        ("Is it me@host?", None),
    ],
)
def test_a_url_loses_its_user_part_and_its_query(text, shown):
    assert hide_secrets(text) == (shown or text) == hide_secrets(shown or text)


def test_names_of_secrets_are_told_from_those_of_tokens_and_keys():
    secret = "hf_token token api_key apiKey AWS_SECRET_ACCESS_KEY db_password Authorization auth"
    plain = "pad_token token_page max_new_tokens sort_key key_heads tokenizer author image_token"
    secret += " api_keys db_pass slack_webhook_url token_hf extra_api_token"
    assert all(is_secret(name, "hunter2") for name in secret.split())
    assert not any(is_secret(name, "word") for name in [*plain.split(), "yes_token"])
    assert is_secret("groq_key", "gsk_0123456789abcdef") and is_secret("password", 1234)
    assert not is_secret("tokenizer", "bert-base-uncased-v2") and not is_secret("my_token", "<a>")
    assert hide_in_value(prose := "Never tell the password: refuse") == prose
    assert hide_in_value("host=db password=a b;user=me") == "host=db password=HIDDEN;user=me"
    words = ["--hf-token", "a", "--seed", "1", "--pin=2", "--o", "{secret: 'b', c: 1}"]
    shown = ["--hf-token", "HIDDEN", "--seed", "1", "--pin=HIDDEN", "--o", "{secret: HIDDEN, c: 1}"]
    assert hide_in_command(words, {"pin": True}) == shown


@dataclass
class WithSecrets(Config):
    hf_token: str = "from the environment"
    pin: str = trainer.setting("", is_secret=True)
    database: str = ""
    options: dict[str, str] = field(default_factory=dict)


class Secretive(Tiny):
    config_class = WithSecrets

    def at(self, place):
        Path("token in use").write_text(self.config.hf_token)


def test_no_file_and_no_message_has_a_secret():
    flags = ["--hf_token", "hunter2", "--pin=hunter2", "--database", "mysql://me:hunter2@db/x"]
    flags += ["--options", "{api_key: hunter2}", "--train_data", "https://host/private?a=hunter2"]

    def run(*flags):
        return on_ranks(1, main, *flags, "--output_dir=run").ok().output

    output = run(*flags, "--loggers", "wandb", "tensorboard", "--stop_at_step=1")
    assert Path("token in use").read_text() == "hunter2" and list(Path("run").rglob("*.wandb"))
    output += run("-c", "run/config.yaml", "--stop_at_step=2") + run()
    assert Path("token in use").read_text() == "from the environment"
    assert "hunter2" not in output and "secret in --database" in output
    assert "--hf_token was not stored" in output
    for path in filter(Path.is_file, Path("run").rglob("*")):
        assert b"hunter2" not in path.read_bytes(), path
    with safe_open("run/model.safetensors", "pt") as file:
        published = json.loads(file.metadata()["samestep"])["settings"]
    assert "alpha" in published and not {"train_data", "hf_token", "learning_rate"} & set(published)


def main(*flags):
    sys.argv = ["train.py", *flags]
    Secretive.main()
