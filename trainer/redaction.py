"""Take secrets out of what is printed, stored with a run, or sent to a logger."""

import re
from collections.abc import Collection, Sequence

HIDDEN = "HIDDEN"

_URL = re.compile(r"(?i)([a-z][\w+.-]*)://([^\s'\"]+)")
# A password may hold a slash or an @, but `host:8080/a@b` has a port and a path.
_USER_PART = re.compile(r"^(?:[^/@:?]*:(?!\d+(?:[/?]|$))[^?]*|[^/?]*)@")
_QUERY = re.compile(r"[?#].+?(?=[.,:;)\]}]*$)")
_ASSIGNMENT = re.compile(r"""([\w.-]+)(["']?\s*[:=]\s*)("[^"]*"|'[^']*'|[^,;{}]*[^\s,;{}])""")

_SECRET_WORDS = {"password", "passwd", "pwd", "passphrase", "secret", "secrets", "apikey"}
_SECRET_ENDINGS = {"credential", "credentials", "auth", "authorization", "cookie", "jwt", "webhook"}
_KINDS_OF_KEY = {
    *("api", "access", "account", "app", "auth", "client", "encryption", "license", "private"),
    *("session", "signing", "ssh", "subscription", "anthropic", "aws", "azure", "hf", "openai"),
    "wandb",
}
_TOKENS_OF_TEXT = {
    *("audio", "begin", "blank", "bos", "class", "cls", "delimiter", "end", "eod", "eos", "eot"),
    *("extra", "first", "image", "last", "mask", "new", "pad", "padding", "per", "placeholder"),
    *("prefix", "sep", "separator", "sos", "special", "start", "stop", "suffix", "think", "unk"),
    *("unknown", "video"),
}


def is_named_like_a_secret(name: str) -> bool:
    """`hf_token` and `api_key` are, but `pad_token`, `token_page` and `sort_key` are not."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    if not words:
        return False
    if _SECRET_WORDS.intersection(words) or words[-1] in _SECRET_ENDINGS:
        return True
    if words[-1] == "token":
        return not _TOKENS_OF_TEXT.intersection(words)
    return "key" in words and bool(_KINDS_OF_KEY.intersection(words[: words.index("key")]))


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
    while pair := _ASSIGNMENT.search(text, start):
        start = pair.end(2)
        if is_named_like_a_secret(pair[1]):
            text = text[:start] + HIDDEN + text[pair.end() :]
    return text


def hide_in_command(words: Sequence[str], secret_flags: Collection[str] = ()) -> list[str]:
    """`secret_flags` are secret whatever their names say."""
    shown, is_secret = [], False
    for word in words:
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            is_secret = flag[2:] in secret_flags or is_named_like_a_secret(flag)
            shown.append(flag + equals + (HIDDEN if is_secret and value else hide_in_value(value)))
            is_secret = is_secret and not equals
        else:
            is_secret = is_secret and word != "-c"
            shown.append(HIDDEN if is_secret else hide_in_value(word))
    return shown
