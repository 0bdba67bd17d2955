import sys

import torch
import transformers

import otel_ml
from otel_ml.integrations.huggingface import OtelMLCallback
from support import frameworks


def rows(count=8):
    return [{"input_ids": torch.tensor([1, 2, i % 9]), "labels": i % 2} for i in range(count)]


def trainer(*callbacks, model=None, count=8, evaluate_on=None, **options):
    config = transformers.BertConfig(
        vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4
    )
    usual = {"per_device_train_batch_size": 2, "num_train_epochs": 2, "logging_steps": 1}
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    return transformers.Trainer(
        model or transformers.BertForSequenceClassification(config),
        transformers.TrainingArguments("out", **usual | quiet | options),
        train_dataset=rows(count),
        eval_dataset=evaluate_on or rows(),
        callbacks=list(callbacks),
    )


class AtStep(transformers.TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.step:
            self.action()


if __name__ == "__main__":
    if sys.argv[1] == "raise":
        trainer(OtelMLCallback(), AtStep(2, lambda: 1 / 0)).train()
    with otel_ml.init(alarms=[frameworks.STOP]) as ctx:
        alarm = AtStep(2, lambda: ctx.rank == 1 and frameworks.sound_the_alarm(ctx))
        trainer(OtelMLCallback(ctx), alarm, count=4000).train()
    torch.distributed.destroy_process_group()
