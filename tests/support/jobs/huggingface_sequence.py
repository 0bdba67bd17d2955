import transformers

from otel_ml.integrations.huggingface import OtelMLCallback
from support.jobs.huggingface_job import rows, trainer
from support.jobs.sequences import Fuse, Outcome, Sequence


class Hooks(transformers.TrainerCallback):
    def __init__(self, at):
        self.at = at

    def on_step_begin(self, args, state, control, **_):
        self.at("step begin")

    def on_step_end(self, args, state, control, **_):
        self.at("step end")

    def on_prediction_step(self, args, state, control, **_):
        self.at("prediction")

    def on_save(self, args, state, control, **_):
        self.at("save")


class HuggingFaceSequence(Sequence):
    callback_class = OtelMLCallback
    namings = (*Sequence.namings, "run_name")

    def new_model(self):
        self.model, self.trainer, self.is_step_reported = None, None, False

    def fit(self, error):
        self._vary_trainer()
        # An evaluation on start gets a step of its own, so as not to hide the last one.
        extra = self.trainer.args.eval_on_start and self.is_step_reported
        return self._train(error, self.done + extra, None)

    def resume(self, checkpoint, error):
        if self.chance("new model"):
            self.new_model()
        self._vary_trainer()
        path, offset = checkpoint
        return self._train(error, offset, path)

    def evaluate(self, error):
        self._vary_trainer()
        job, known, predicted = self.trainer, len(self.trainer.state.log_history), {}
        self._listen(Fuse(self, error, {"prediction": 1}).at, place=1)
        if self.chance("predict", 0.3):
            status = self.attempt(lambda: predicted.update(job.predict(rows()).metrics))
        else:
            status = self.attempt(job.evaluate)
        found = [*job.state.log_history[known:], predicted]
        points = [(self.done, *item) for row in found for item in row.items() if item[0] != "step"]
        return Outcome(points, trains=False, status=status)

    def _vary_trainer(self):
        self.vary_callback()
        if self.trainer is None or self.chance("new trainer"):
            options = {
                "logging_steps": self.choose("logging_steps", [1, 3]),
                "eval_strategy": self.choose("eval_strategy", ["no", "epoch", "steps"]),
                "eval_on_start": self.chance("eval_on_start", 0.2),
                "restore_callback_states_from_checkpoint": self.chance("restore callbacks"),
                "run_name": f"life{self.lives}" if self.naming == "run_name" else None,
            }
            self.trainer = trainer(
                model=self.model, eval_steps=3, save_strategy="steps", save_steps=3, **options
            )
            self.model = self.trainer.model

    def _listen(self, at, place):
        callbacks = [self.callback]
        callbacks.insert(place, Hooks(at))
        for callback in callbacks:
            self.trainer.pop_callback(type(callback))
            self.trainer.add_callback(callback)

    def _train(self, error, offset, path):
        job = self.trainer
        fuse = Fuse(self, error, {"step begin": 8, "step end": 8, "prediction": 2, "save": 2})
        job.args.output_dir = f"out{self.loops}"

        def at(hook):
            if hook == "save":
                saved = f"{job.args.output_dir}/checkpoint-{job.state.global_step}"
                self.checkpoints.append((saved, offset))
            fuse.at(hook)

        place = self.choose("at", [0, 1])
        self._listen(at, place)
        status = self.attempt(lambda: job.train(resume_from_checkpoint=path))

        load = transformers.TrainerState.load_from_json
        start = load(f"{path}/trainer_state.json") if path else transformers.TrainerState()
        points = [
            (row["step"] + offset, name, value)
            for row in job.state.log_history[len(start.log_history) :]
            for name, value in row.items()
            if name != "step"
        ]
        done = offset + job.state.global_step
        if any(step == done for step, _, _ in points):
            self.is_step_reported = True
        elif job.state.global_step > start.global_step:  # Its timers, unless they were cut off.
            self.is_step_reported = status == "finished" or (fuse.hook, place) != ("step end", 0)
        elif path or done != self.done:
            self.is_step_reported = False
        self.done = done
        return Outcome(points, trains=True, status=status)
