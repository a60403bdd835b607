"""Run benchmarks, print their tables, and keep them in benchmarks/results/."""

import argparse
import importlib
import json
import os
from pathlib import Path

BENCHMARKS = {
    "gpu": "one GPU, beside hand-tuned loops and Hugging Face's Trainer (tiny on a CPU)",
    "small_steps": "a small LSTM in one process and on 2 DDP ranks, beside every peer",
    "sharded": "FSDP and ZeRO beside hand-written loops on the same engines",
    "release": "steps and memory beside release 1.0 (needs the git history)",
    "launch": "seconds from launch to the first step",
    "saving": "how long a checkpoint stalls training",
    "store": "the same with an S3 server, beside a local disk (needs SeaweedFS)",
    "checkpoint_ranks": "saving and resuming on 1, 2 and 4 ranks (needs SeaweedFS and git)",
    "many_ranks": "a rank's messages, sockets and memory on 2, 4 and 8 ranks (needs git)",
    "long_sequences": "a long sequence's activations, on one rank and split over two",
    "streams": "a decode-bound ShardedStream beside a DataLoader, and how well it mixes",
    "sampling": "the samplers on 10 million lengths",
    "shakespeare": "time to a held-out loss of 1.88 (needs tiny_shakespeare.txt)",
    "spikes": "finding corrupt documents from a run's folder (needs tiny_shakespeare.txt)",
    "lora": "LoRA on SmolLM2-135M (needs gsm8k_train.jsonl)",
    "memory": "peak memory per rank of a 100M-parameter model, and over 100,000 steps",
    "joint": "memory of a loss over the whole batch, at ten times the batch",
    "growth": "resuming a run of ten times the tensors, or of the metrics",
    "reading": "ten times the data (needs beijing_pm25.csv, tiny_shakespeare.txt)",
    "limits": "ten times the rows or columns of a table, and files past the limits",
    "programs": "1,000 generated programs beside a plain loop; writes supported.md",
    "wide_programs": "1,000 generated programs with other losses, data and optimizers",
    "audits": "what the audits cost over 1,000 steps",
    "ports": "the manual's two ports beside Lightning's and Hugging Face's trainers",
    "families": "every causal model type beside its own loss; writes model-families.md",
    "templates": "the tokens that are learnt, under the chat templates that TRL ships",
    "dpo_parity": "DPO's loss and gradient beside TRL's",
    "dpo_reviews": "DPO on SmolLM2-135M (needs imdb_sentences.tsv)",
    "grpo_parity": "GRPO's loss and gradient beside TRL's",
    "grpo_speed": "a step of GRPO on SmolLM2-135M, beside TRL's (needs gsm8k_train.jsonl)",
    "grpo_sums": "GRPO teaches SmolLM2-135M to answer sums with a bare number",
    "qlora": "peak memory of loading and training in 4 bits, beside LoRA and TRL",
    "pictures": "SmolVLM-256M learns a small task, and its export answers in transformers",
    "kills": "kill -9 at 100 random moments",
    "kills_across_backends": "1,000 kills of --deterministic runs, each restarted on other ranks",
    "deterministic": "what --deterministic costs in time, memory and traffic",
}
MODULES = {
    "gpu": "gpu.benchmark",
    "programs": "programs.benchmark",
    "wide_programs": "programs.wide",
}
RESULTS = Path(__file__).parent / "results"


def main() -> None:
    listing = "\n".join(f"  {name:22} {text}" for name, text in BENCHMARKS.items())
    parser = argparse.ArgumentParser(epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument(
        "--data", type=Path, default=Path("raw_data"), help="where the data files are"
    )
    parser.add_argument("--rounds", type=int, help="default: each benchmark's own")
    parser.add_argument("--results", type=Path, default=RESULTS, help="where the tables go")
    parser.add_argument(
        "--jobs",
        nargs="+",
        choices=["pretrain", "large", "lora", "small", "sampling"],
        help="for gpu: only these of its jobs",
    )
    options = parser.parse_args()
    if options.jobs and options.names != ["gpu"]:
        parser.error("--jobs is for the benchmark gpu alone")
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {unknown.pop()}")
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or the ranks could not be forked
    os.environ["PYTHONWARNINGS"] = "ignore:resource_tracker"  # ranks end without cleaning up
    options.results.mkdir(exist_ok=True)

    from .report import draw_chart, format_table

    for name in options.names or BENCHMARKS:
        module = importlib.import_module(f"benchmarks.{MODULES.get(name, name)}")
        if missing := [
            file for file in getattr(module, "NEEDS", ()) if not (options.data / file).exists()
        ]:
            print(f"Skipping {name}: {options.data} has no {', '.join(missing)}.\n")
            continue
        rounds = options.rounds or getattr(module, "ROUNDS", 1)
        chosen = {"names": options.jobs} if options.jobs else {}
        tables = module.measure(options.data.resolve(), rounds, **chosen)
        (options.results / f"{name}.json").write_text(json.dumps(tables, indent=1))
        print("\n".join(map(format_table, tables)), flush=True)
        if any(table.get("failed") for table in tables):
            parser.exit(1, f"Error: a contender in {name} failed. Its output is above the table.\n")
    paths = [options.results / f"{name}.json" for name in BENCHMARKS]
    stored = [table for path in paths if path.exists() for table in json.loads(path.read_text())]
    draw_chart([table for table in stored if "rounds" in table], options.results / "chart.png")


if __name__ == "__main__":
    main()
