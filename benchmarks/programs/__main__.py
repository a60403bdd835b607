"""Run one generated program beside the plain loop. If it fails, find a smaller one that does."""

import argparse
import sys

from tests.programs import choices as of_models
from tests.programs.choices import Choices, shrink, words
from tests.programs.compare import BACKENDS, Verdict
from tests.programs.generated import judge_generated
from tests.programs.wide import choices as of_wide_programs
from tests.programs.wide.program import judge_wide

from .launches import FAILURES, judge_in_launches


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.programs", description=__doc__)
    parser.add_argument("backend", choices=BACKENDS)
    parser.add_argument("choices", nargs="*", help="such as block=gru tie=head")
    parser.add_argument("--wide", action="store_true", help="one of tests/programs/wide/")
    options = parser.parse_args()
    family = of_wide_programs if options.wide else of_models
    judge_case = judge_wide if options.wide else judge_generated
    try:
        choices = family.parse(" ".join(options.choices))
    except ValueError as error:
        parser.error(str(error))

    def judge(choices: Choices) -> Verdict:
        ((_, verdict),) = judge_in_launches([(options.backend, words(choices))], judge_case)
        return verdict

    print(*(verdict := judge(choices)), flush=True)
    if verdict.kind in FAILURES:
        smallest = shrink(choices, lambda fewer: judge(fewer).kind == verdict.kind)
        sys.exit(f"The smallest that fails: {family.command(smallest, options.backend)}")


if __name__ == "__main__":
    main()
