"""An ordinary Trainer script for ZeRO-3, with one global batch on any number of ranks.

It takes the same flags as counting.py, and prints the same lines. It handles no signal itself.
"""

import argparse
import os
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

GLOBAL_BATCH, STEP_SECONDS = 6, 0.05


class Show(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if state.is_world_process_zero and "loss" in logs:
            os.write(1, f"step {state.global_step} loss {logs['loss']:.6f}\n".encode())
        time.sleep(STEP_SECONDS)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--save-every", type=int, required=True)
    parser.add_argument("--output", required=True)
    args = parser.parse_args()
    torch.manual_seed(0)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (60, 8))]
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes))
    arguments = TrainingArguments(
        args.output,
        max_steps=args.steps,
        save_steps=args.save_every,
        save_total_limit=1,
        logging_steps=1,
        per_device_train_batch_size=GLOBAL_BATCH // int(os.environ["WORLD_SIZE"]),
        learning_rate=1e-3,
        weight_decay=0.1,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = Trainer(model, arguments, train_dataset=data, callbacks=[Show()])
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output))


if __name__ == "__main__":
    main()
