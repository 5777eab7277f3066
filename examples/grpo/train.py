"""GRPO on a CPU, with rollouts from `rolloutd serve examples/grpo/sums.py`."""

import argparse

from trl import GRPOConfig, GRPOTrainer

from rolloutd.clients.trl import Rollouts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--connect", default="tcp://127.0.0.1:5000", help="the daemon's address")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--output", default="runs/grpo", help="gets the model, and the curve in trainer_state.json")
args = parser.parse_args()

rollouts = Rollouts(args.connect)
trainer = GRPOTrainer(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    train_dataset=rollouts.dataset(),
    rollout_func=rollouts.rollout_func,
    reward_funcs=rollouts.reward_func,
    args=GRPOConfig(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=12,
        learning_rate=2e-5,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    ),
)
trainer.train()
trainer.save_model()
trainer.save_state()
