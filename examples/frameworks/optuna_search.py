"""An Optuna study in which each of its trials is a trial of one experiment."""

import optuna

import otel_ml


def objective(trial):
    rate = trial.suggest_float("rate", 1e-3, 0.5, log=True)
    with search.trial(f"trial-{trial.number}", params=trial.params) as ctx:
        weight = 1.0
        for step in range(20):
            weight -= rate * 2 * weight
            ctx.report({"loss": weight**2}, step=step)
            trial.report(weight**2, step)
            if trial.should_prune() or ctx.should_stop:
                raise optuna.TrialPruned
    return weight**2


with otel_ml.init(experiment="search", trial="study") as search:
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objective, n_trials=12)
