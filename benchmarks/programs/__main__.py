"""Run one generated program beside the plain loop. If it fails, find a smaller one that does."""

import argparse
import sys

from tests.programs.choices import Choices, command, parse, shrink, words
from tests.programs.compare import BACKENDS, Verdict

from .launches import FAILURES, judge_in_launches


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.programs", description=__doc__)
    parser.add_argument("backend", choices=BACKENDS)
    parser.add_argument("choices", nargs="*", help="such as block=gru tie=head")
    options = parser.parse_args()
    try:
        choices = parse(" ".join(options.choices))
    except ValueError as error:
        parser.error(str(error))

    def judge(choices: Choices) -> Verdict:
        ((_, verdict),) = judge_in_launches([(options.backend, words(choices))])
        return verdict

    print(*(verdict := judge(choices)), flush=True)
    if verdict.kind in FAILURES:
        smallest = shrink(choices, lambda fewer: judge(fewer).kind == verdict.kind)
        sys.exit(f"The smallest that fails: {command(smallest, options.backend)}")


if __name__ == "__main__":
    main()
