"""URLs that need no server."""

from pathlib import Path

import pytest

from harness import on_ranks
from toy import NOISY, call, fit
from trainer.errors import hide_secrets


def stop_and_continue(url):
    call("fit", "cpu", output_dir=url, stop_at_step=3, **NOISY)
    return call("fit", "cpu", output_dir=url)["eval/loss"]


@pytest.mark.parametrize("url", ["memory://runs/one", "file://{}/run"])
def test_other_protocols_resume_bit_for_bit(url, tmp_path):
    expected = fit("cpu", 1, "unbroken", **NOISY).ok().results[0]["eval/loss"]
    outcome = on_ranks(1, stop_and_continue, url.format(tmp_path)).ok()
    assert outcome.results == [expected] and "after step 3" in outcome.output
    assert not list(Path().glob("*:"))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at https://me:pw@host/a.csv.", "at https://me:HIDDEN@host/a.csv."),
        ("'https://h/a?sv=1&sig=x%2B' b", "'https://h/a?sv=1&sig=HIDDEN' b"),
        ("http://localhost:80/a@b?split=train", "http://localhost:80/a@b?split=train"),
    ],
)
def test_only_the_secret_parts_of_a_url_are_hidden(text, shown):
    assert hide_secrets(text) == shown
