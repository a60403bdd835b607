"""Take secrets out of what is printed, stored with a run, or sent to a logger."""

import re
from collections.abc import Mapping, Sequence

HIDDEN = "HIDDEN"

_URL = re.compile(r"(?i)([a-z][\w+.-]*)://((?:[^\s/]*@)?[^\s'\"]+)")
# A password may hold a slash or an @, but `host:8080/a@b` has a port and a path.
_USER_PART = re.compile(r"^(?![^/@:]+:\d+(?:[/?]|$))(?:[^/@:?]*:[^?]*|[^/?]*)@")
_QUERY = re.compile(r"[?#].+?(?=[.,:;)\]}]*$)")
# A colon counts only where a mapping's key would stand, as it also follows words in prose.
_PAIR = re.compile(
    r"""(?:([\w.-]+)=|(?:^|[{,])\s*["']?([\w.-]+)["']?:\s*)("[^"]*"|'[^']*'|[^,;{}]*[^\s,;{}])"""
)
_LOOKS_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-]{16,}")

_SECRET_WORDS = {
    "password",
    "passwd",
    "pwd",
    "passphrase",
    "secret",
    "secrets",
    "apikey",
    "webhook",
}
_SECRET_ENDINGS = {"credential", "credentials", "auth", "authorization", "cookie", "jwt"}
_OF_AN_ACCOUNT = {
    *("api", "access", "account", "admin", "app", "auth", "bearer", "client", "db", "encryption"),
    *("license", "private", "refresh", "session", "signing", "ssh", "subscription"),
    *("anthropic", "aws", "azure", "github", "hf", "hub", "openai", "slack", "wandb"),
}
_OF_A_TEXT = {
    *("answer", "assistant", "audio", "begin", "blank", "bos", "class", "cls", "delimiter", "end"),
    *("eod", "eos", "eot", "extra", "first", "image", "last", "mask", "new", "no", "pad"),
    *("padding", "per", "placeholder", "prefix", "sep", "separator", "sos", "special", "start"),
    *("stop", "suffix", "think", "unk", "unknown", "video", "yes"),
}


def is_secret(name: str, value: object) -> bool:
    """By its name: `hf_token` and `api_key` are, but `pad_token` and `sort_key` are not."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    if not words or isinstance(value, bool | float | None):
        return False
    if isinstance(value, int):
        return words[-1] in _SECRET_WORDS
    if _SECRET_WORDS.intersection(words) or words[-1] in _SECRET_ENDINGS:
        return True
    is_of_an_account = bool(_OF_AN_ACCOUNT.intersection(words))
    if is_of_an_account and {"key", "keys", "token", "tokens", "pass"}.intersection(words):
        return True
    if words[-1] == "token" and not _OF_A_TEXT.intersection(words):
        return not str(value).startswith(("<", "["))  # Such a value is a tokenizer's.
    # Any other key or token is told by its value.
    may_be_one = re.search("key|token(?!i[sz])|pass", name.lower())
    return bool(may_be_one and _LOOKS_RANDOM.fullmatch(str(value)))


def hide_secrets(text: str) -> str:
    """Take the whole user part and the whole query out of each URL in `text`."""

    def hide(url: re.Match[str]) -> str:
        protocol, rest = url[1], _USER_PART.sub(f"{HIDDEN}@", url[2])
        # In a store's URL, a question mark without a value is a glob's.
        if protocol.lower().startswith("http") or "=" in rest:
            rest = _QUERY.sub(f"?{HIDDEN}", rest)
        return f"{protocol}://{rest}"

    return _URL.sub(hide, text)


def hide_in_value(text: str) -> str:
    """For a setting's text, which may also hold pairs such as `password=…` or `{token: …}`."""
    text, start = hide_secrets(text), 0
    while pair := _PAIR.search(text, start):
        start = pair.start(3)
        if is_secret(pair[1] or pair[2], pair[3].strip("'\"")):
            text = text[:start] + HIDDEN + text[pair.end() :]
    return text


def hide_in_command(words: Sequence[str], declared: Mapping[str, bool | None]) -> list[str]:
    """`declared` says of some flags whether they are secret, whatever their names say."""
    shown, flag = [], ""
    for word in words:
        lead, value = "", word
        if word.startswith("--") or word == "-c":
            flag, equals, value = word.partition("=")
            lead = flag + equals
        setting = flag.removeprefix("--").partition(".")[0]
        hides = declared.get(setting)
        if hides is None:
            hides = is_secret(flag, value) or is_secret(setting, value)
        shown.append(lead + (HIDDEN if hides and value else hide_in_value(value)))
        if lead.endswith("="):
            flag = ""
    return shown
