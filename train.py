"""Fine-tune a causal language model. An ordinary accelerate script: it imports nothing of mylaunch.

    mylaunch --config configs/z3_compile.yaml train.py
    mylaunch --config configs/z3_compile.yaml train.py --model HuggingFaceTB/SmolLM2-135M

With no arguments it needs no network: a small new Llama learns the Python language reference, which
comes with Python. Run it again with the same --output, and it resumes from its last checkpoint.
"""

import argparse
import json
import shutil
import signal
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, Subset
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, LlamaConfig

WARMUP_STEPS = 10
EVAL_SEQUENCES = 32
# A checkpoint continues only a run that had the same values of these.
IDENTITY = ("model", "data", "length", "seed")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tune a causal language model.")
    parser.add_argument("--model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--data", help="a UTF-8 text file")
    parser.add_argument("--output", type=Path, default=Path("output"))
    parser.add_argument("--steps", type=positive, default=60)
    parser.add_argument("--save-every", type=positive, default=100, metavar="STEPS")
    parser.add_argument("--batch-size", type=positive, default=4, help="sequences a rank")
    parser.add_argument("--length", type=positive, default=128, help="tokens a sequence")
    parser.add_argument("--lr", type=float, help="default: 5e-5 with --model, else 2e-3")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.data and not Path(args.data).is_file():
        parser.error(f"--data {args.data}: no such file")
    args.lr = args.lr or (5e-5 if args.model else 2e-3)
    return args


def show(accelerator: Accelerator, line: str) -> None:
    if accelerator.is_main_process:  # accelerator.print would print on every node
        print(line, flush=True)


def load_model(name: str | None) -> tuple[Any, Any]:
    if name:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model, AutoTokenizer.from_pretrained(name)
    tokenizer = ByT5Tokenizer(extra_ids=0)  # one token a byte, so it needs no files
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=4,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    return AutoModelForCausalLM.from_config(config), tokenizer


def load_sequences(args: argparse.Namespace, tokenizer: Any) -> tuple[Any, Any]:
    """The text in pieces of equal length: those to train on, and those held out."""
    text = Path(args.data).read_text("utf-8-sig") if args.data else "\n".join(topics.values())
    tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    count = len(tokens) // args.length
    if count < 2:
        sys.exit(f"{args.data} has {len(tokens)} tokens. It needs twice --length, or more.")
    sequences = torch.tensor(tokens[: count * args.length]).view(count, args.length)
    held_out = min(EVAL_SEQUENCES, max(1, count // 10))
    return sequences[:-held_out], sequences[-held_out:]


def in_training_order(sequences: Any, first: int, last: int, seed: int) -> Subset:
    """Items `first` to `last` of a run of shuffled epochs, so a resumed run sees the same data."""
    generator = torch.Generator().manual_seed(seed)
    epochs = [
        torch.randperm(len(sequences), generator=generator)
        for _ in range(last // len(sequences) + 1)
    ]
    return Subset(sequences, torch.cat(epochs)[first:last].tolist())


def checkpoints(output: Path) -> dict[int, Path]:
    """The whole checkpoints by step. One gets its name only when every rank has written it."""
    steps = (path.name.removeprefix("checkpoint-") for path in output.glob("checkpoint-*"))
    return {n: output / f"checkpoint-{n}" for n in sorted(int(s) for s in steps if s.isdecimal())}


def identity(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in IDENTITY}


def save_checkpoint(
    accelerator: Accelerator, args: argparse.Namespace, step: int, seen: int
) -> None:
    draft = args.output / "unfinished-checkpoint"
    if accelerator.is_main_process:
        shutil.rmtree(draft, ignore_errors=True)
    accelerator.wait_for_everyone()
    accelerator.save_state(draft)
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        sizes = {"ranks": accelerator.num_processes, "batch_size": args.batch_size, "seen": seen}
        (draft / "run.json").write_text(json.dumps({"format": 1, **sizes, **identity(args)}))
        draft.rename(args.output / f"checkpoint-{step}")
        for old in list(checkpoints(args.output).values())[:-2]:
            shutil.rmtree(old)
    accelerator.wait_for_everyone()
    show(accelerator, f"saved {args.output / f'checkpoint-{step}'}")


def progress(accelerator: Accelerator, args: argparse.Namespace) -> tuple[int, int]:
    """The steps so far, and the sequences that they took, on whatever number of ranks."""
    step, seen = max(checkpoints(args.output), default=0), 0
    if step:
        saved = json.loads((checkpoints(args.output)[step] / "run.json").read_text())
        for name, value in identity(args).items():
            if saved[name] != value:
                sys.exit(
                    f"{args.output} holds a run whose {name} was {saved[name]}, not {value}. "
                    "Choose another --output."
                )
        per_step = saved["batch_size"] * saved["ranks"] * accelerator.gradient_accumulation_steps
        seen = saved.get("seen", step * per_step)
    return step, seen


@torch.no_grad()
def evaluate(accelerator: Accelerator, model: Any, loader: DataLoader) -> float:
    model.eval()
    losses = [
        accelerator.gather_for_metrics(model(input_ids=batch, labels=batch).loss.repeat(len(batch)))
        for batch in loader
    ]
    model.train()
    return float(torch.cat(losses).mean())


def main() -> None:
    args = parse_arguments()
    stop_signal = [0]
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda number, _: stop_signal.append(number))

    accelerator = Accelerator()
    set_seed(args.seed)
    step, seen = progress(accelerator, args)
    model, tokenizer = load_model(args.model)
    train_set, eval_set = load_sequences(args, tokenizer)
    per_step = args.batch_size * accelerator.num_processes * accelerator.gradient_accumulation_steps
    remaining = in_training_order(train_set, seen, seen + (args.steps - step) * per_step, args.seed)
    # With generators of their own, the loaders leave dropout's random numbers alone.
    model, optimizer, train_loader, eval_loader = accelerator.prepare(
        model,
        torch.optim.AdamW(model.parameters(), lr=args.lr),
        DataLoader(remaining, args.batch_size, generator=torch.Generator()),
        DataLoader(eval_set, args.batch_size, generator=torch.Generator()),
    )
    if step:
        accelerator.load_state(str(checkpoints(args.output)[step]))
        show(accelerator, f"resumed from step {step}")
    show(accelerator, f"eval loss before {evaluate(accelerator, model, eval_loader):.4f}")

    for batch in train_loader:
        for group in optimizer.param_groups:
            group["lr"] = args.lr * min(1.0, (step + 1) / WARMUP_STEPS)
        with accelerator.accumulate(model):
            loss = model(input_ids=batch, labels=batch).loss
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        if not accelerator.sync_gradients:
            continue
        step, seen = step + 1, seen + per_step
        # The signal reaches the ranks at different moments, so they decide together.
        mine = torch.tensor([[loss.item(), stop_signal[-1]]], device=accelerator.device)
        losses, signals = accelerator.gather(mine).T
        show(accelerator, f"step {step} loss {losses.mean():.6f} ({step / args.steps:.0%})")
        if signals.any() or step % args.save_every == 0:
            save_checkpoint(accelerator, args, step, seen)
        if signals.any():
            sys.exit(128 + int(signals.max()))

    show(accelerator, f"eval loss after {evaluate(accelerator, model, eval_loader):.4f}")
    accelerator.unwrap_model(model).save_pretrained(
        args.output,
        is_main_process=accelerator.is_main_process,
        state_dict=accelerator.get_state_dict(model),
    )
    if accelerator.is_main_process:
        tokenizer.save_pretrained(args.output)
    show(accelerator, f"saved the model in {args.output}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
