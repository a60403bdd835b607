"""A generated program is a few named choices. generated.py says what each one does."""

import random
from collections.abc import Callable

Choices = dict[str, str]

_TABLE = {  # for each name: the share of programs that make this choice, and its options
    "block": (0.7, "norm conv gru lstm attention transformer nested experts complex"),
    "layout": (0.35, "no_blocks one_block three_blocks repeated called_twice reversed"),
    "table": (0.15, "padding_idx max_norm sparse"),
    "tie": (0.25, "head across_blocks block_and_root inside_a_block"),
    "parametrize": (0.25, "weight_norm old_weight_norm symmetric pruning low_rank"),
    "hook": (0.3, "forward pre_forward backward gradient accumulated activation optimizer"),
    "buffer": (0.3, "constant unsaved late replaced growing counter"),
    "container": (0.25, "tuple dict dataclass object"),
    "recompute": (0.25, "flag reentrant non_reentrant"),
    "extra": (0.25, "scalar double integer empty parameter_list teacher"),
    "unused": (0.3, "always some_steps some_samples skipped_block detached_block"),
    "frozen": (0.25, "block first biases all_but_last"),
    "penalty": (0.25, "all_weights one_weight activations input_gradient second_pass"),
    "optimizer": (
        0.7,
        "adamw fused_adamw amsgrad nadam radam adamax adagrad adadelta rmsprop asgd nesterov "
        "adafactor muon lars group_state elementwise",
    ),
    "groups": (0.25, "by_shape trainable_only reversed partial"),
    "scheduler": (0.35, "step cosine lambda one_cycle sequential"),
    "clip": (0.35, "tight loose"),
    "freeze": (0.3, "block first unfreeze alternate add_group"),
    "write": (0.3, "clamp data assign row from_another load_state_dict vector in_forward"),
    "gradient": (0.25, "scale mask drop assign centre clip_value clip_norm"),
    "mode": (0.2, "eval_block eval_all override"),
    "setting": (0.15, "rate decay reset_state"),
    "when": (0.4, "1 3"),
    "data": (0.5, "ragged some_without_targets"),
    "micro_batch": (0.6, "2 3 7"),
    "stop": (0.25, "1 2 3"),
}
LONG, LATE = "13", "11"
"""The `steps` of a long program, and a `when` that lies after a launch's audited first steps."""
OPTIONS = {name: options.split() for name, (_, options) in _TABLE.items()}
OPTIONS["when"].append(LATE)
OPTIONS["steps"] = [LONG]
PROGRAM_COUNT = 1000
_CLASHES = [  # what PyTorch itself cannot run
    ("table=sparse", "optimizer clip gradient tie=head penalty=all_weights extra=teacher"),
    ("freeze=add_group", "scheduler optimizer=adagrad"),
    ("block=complex", "optimizer=fused_adamw optimizer=adafactor optimizer=muon"),
    ("block=complex", "gradient=clip_value write=vector"),
    ("extra=double", "write=vector"),
    ("extra=integer", "write=vector"),
    ("extra=empty", "optimizer=adafactor"),
    ("block=transformer", "penalty=input_gradient"),
    ("recompute=reentrant", "container penalty=input_gradient"),
]


def draw(seed: int) -> Choices:
    """One program in seven is long, and half of those begin their changes late."""
    choices = _draw_from_table(seed)
    chance = random.Random(f"length {seed}")  # its own, so that no other choice depends on it
    if chance.random() < 1 / 7:
        if chance.random() < 0.5:
            choices["when"] = LATE
        choices["steps"] = LONG
    return choices


def _draw_from_table(seed: int) -> Choices:
    chance = random.Random(seed)
    while True:
        choices = {
            name: chance.choice(options.split())
            for name, (share, options) in _TABLE.items()
            if chance.random() < share
        }
        made = {*choices, *words(choices).split()}
        if not any(one in made and made & set(others.split()) for one, others in _CLASHES):
            return choices
        # These draws decide nothing. Without them some seeds would give other programs, and the
        # counts of different releases could not be compared.
        if chance.random() < 0.5:
            chance.randrange(1)


def shrink(choices: Choices, fails: Callable[[Choices], bool]) -> Choices:
    """Drop choices for as long as the program still fails."""
    while True:
        before = choices
        for name in before:
            if fails(fewer := {key: value for key, value in choices.items() if key != name}):
                choices = fewer
        if choices == before:
            return choices


def words(choices: Choices) -> str:
    return " ".join(f"{name}={option}" for name, option in choices.items())


def parse(text: str) -> Choices:
    choices = dict(word.partition("=")[::2] for word in text.split())
    for name, option in choices.items():
        if option not in OPTIONS.get(name, ()):
            raise ValueError(
                f"{name}={option}: choose from {', '.join(OPTIONS.get(name, OPTIONS))}"
            )
    return choices


def command(choices: Choices, backend: str) -> str:
    return f"python -m benchmarks.programs {backend} {words(choices)}"
