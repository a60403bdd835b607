"""From the state.json of an earlier format to today's. No other code knows an earlier format."""

from typing import Any

from ..config.directions import directions_named_in, usual_direction

FORMAT_VERSION = 3
State = dict[str, Any]

_NO_MORE_ZERO_GRADIENTS = (
    "this run was begun by samestep 1.0, which gave a zero gradient to a parameter that a step "
    "left unused, so that momentum and decay moved it. From here on, such a parameter stays as it "
    "is, as in a plain loop."
)
_DENOMINATORS = (
    "this run was begun before samestep 1.2. If its loss is a cross-entropy with class weights or "
    "ignored labels and it has no loss_weight, its micro-batches were weighted wrongly. From here "
    "on, they are weighted as in a plain loop."
)
_NEW_WORKERS = (
    "this run was begun before samestep 1.2, whose loader workers did not see a callback's changes "
    "to the dataset. From here on, they see them from the next epoch, as in a plain loop."
)
_ONE_RESULT = (
    "this run was begun before samestep 1.2, whose eval and predict modes used the best "
    "checkpoint while model.safetensors held the last weights. From here on, all of them use the "
    "last. For the best, add --use_best."
)


def migrate(state: State, version: int) -> State:
    """`corrections` gets a notice for each wrong result that ends with the resume."""
    state["corrections"] = []
    for older_version in range(version, FORMAT_VERSION):
        _TO_THE_NEXT_FORMAT[older_version](state)
    return state


def _from_1_to_2(state: State) -> None:
    settings = state["settings"]
    guessed_direction = _guessed_direction(settings["monitor"] or "")
    if settings["monitor_mode"] == guessed_direction:
        # Format 1 stored the direction even where it had only guessed it.
        settings["monitor_mode"] = None

    state |= {
        "left_at_default": [],
        "micro_batch_size_was_found": False,
        "finished_by_callback": False,
        "eval_sets": None,
        "forward_writes": [],
    }
    state["model"] = {
        "set_at_start": [],
        "unfrozen": [],
        "frozen": [],
        "modes": {},
        "renamed": [],
        "changed_buffers": [],
        "sharing_memory": None,
    }
    state["optimizer"] |= {
        "shared": {},
        "attributes": {},
        "groups": [],
        "added_groups": [],
        "members": {},
        "was_replaced": False,
        "unused_get_zeros": True,
    }
    state["schedule"]["edits"] = {}
    window = state["window"]
    norm = window.pop("grad_norm")
    window["grad_norms"] = [] if norm is None else [("", norm)]
    window["padding"] = {}
    for name, callback in state["callbacks"].items():
        if name.startswith("SkipLossSpikes"):
            callback["named"] = {}


def _from_2_to_3(state: State) -> None:
    # Format 2 watched the weights in every step, so no step before this one went unaudited.
    state["audits"] = {"last_step": None, "forward_writes": state.pop("forward_writes")}
    for name, optimizer in state.items():
        if name.partition("-")[0] == "optimizer" and optimizer.pop("unused_get_zeros"):
            state["corrections"].append(_NO_MORE_ZERO_GRADIENTS)

    # Such a run had no audit of its loss, and synchronised BatchNorm only if it was asked to.
    settings = state["settings"]
    settings["per_micro_batch_loss"] = True
    settings.setdefault("sync_batch_norm", False)
    # Its average began at the initial weights, and its final weights were its last.
    settings["ema_warmup"] = False
    settings.setdefault("use_best", False)
    settings.setdefault("sanity_eval_batches", 0)
    old_choices = {"sync_batch_norm", "use_best", "sanity_eval_batches"}
    monitor = settings["monitor"]
    if monitor and usual_direction(monitor) != _guessed_direction(monitor):
        settings["monitor_mode"] = settings["monitor_mode"] or _guessed_direction(monitor)
        old_choices.add("monitor_mode")
    state["left_at_default"] = [n for n in state["left_at_default"] if n not in old_choices]

    # Until the run goes on, eval and predict modes take its best checkpoint, as they did.
    state["export_settings"] = {}
    if settings["monitor"] and not settings["use_best"]:
        state["corrections"].append(_ONE_RESULT)

    state["window"]["worst"] = {}

    # It kept a stream's own state alone, with nothing by which to audit that.
    progress = state["progress"]
    if progress["stream_state"] is not None:
        progress["stream_state"] = {"unaudited_state": progress["stream_state"]}

    is_split_by_tokens = settings["global_batch_tokens"] or settings["micro_batch_tokens"]
    if is_split_by_tokens or settings["micro_batch_size"] < settings["global_batch_size"]:
        state["corrections"].append(_DENOMINATORS)
    if settings["num_workers"]:
        state["corrections"].append(_NEW_WORKERS)


def _guessed_direction(monitor: str) -> str:
    """As format 2 had it: by the metric's name or else its set's, and min in any doubt."""
    for part in reversed(monitor.split("/")):
        if directions := directions_named_in(part):
            return "min" if "min" in directions else "max"
    return "min"


_TO_THE_NEXT_FORMAT = {1: _from_1_to_2, 2: _from_2_to_3}
