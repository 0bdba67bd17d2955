"""Which way a metric is better, and what is shown when nobody knows."""

import csv
import io

import pytest

import otel_ml
from support.terminal import run

HIGHER = """
pass@1 eval/pass@10 humaneval/pass_at_1 mfu perf/mfu/actor eval/mmlu win_rate eval/gsm8k
arc_challenge/acc_norm,none gsm8k/exact_match,strict-match mmlu_astronomy hellaswag_len_norm
rewards/accuracies rewards/margins mean_token_accuracy rewards/format_reward/mean reward
critic/score/mean val-core/aime/acc/maj@32/mean critic/vf_explained_var perf/throughput
val_MulticlassF1Score BinaryAUROC R2Score MatthewsCorrCoef val_acc_epoch Accuracy/train top1 acc@5
metrics/mAP50-95(B) coco/bbox_mAP_50 mIoU val/dice AP75 mar_100 Recall@10 nDCG@10 hits@1 R@1
rougeLsum sacrebleu CIDEr chrF++ BERTScore si_sdr pesq psnr ms_ssim inception_score clip_score
rollout/ep_rew_mean charts/episodic_return episode_reward_mean success_rate time/fps charts/SPS
train_samples_per_second tokens/s tok/sec throughput/device/tokens_per_sec tflops
test_neg_mean_squared_error log_likelihood eval_spearmanr length_controlled_winrate
reward_per_episode val_dice_coef ade20k/mIoU sem_seg/mIoU score mean_test_score
TFLOP/s/GPU PeakSignalNoiseRatio mask_AP top-1-acc
"""
LOWER = """
loss val/loss Loss/train train_loss_step valLoss loss_dice dice_loss f1_loss loss/iou reward_loss
actor/kl_loss train/entropy_loss losses/value_loss lm_loss logloss nll cross_entropy val_ppl
wikitext/word_perplexity,none bits_per_byte eval/mmlu/bpb mmlu_ce_loss top1_error error_rate rmse
val_mae MeanSquaredError mape brier_score ece wer eval/cer eer fid fid_score fid50k_full lpips
hd95 negative_log_likelihood false_positive_rate kl_divergence time/data time/save_weights
step_time eval_runtime latency_ms timing_s/gen timing_per_token_ms/gen sec/step reward_model/loss
"""
NEITHER = """
epoch step trainer/global_step lr learning_rate grad_norm foo margin value x1 损失 num_tokens
loss_scale loss_weight weight/loss reward_std frac_reward_zero_std acc_stderr,none loss/f1
rewards/rejected logps/chosen objective/kl entropy clip_ratio completions/mean_length
critic/advantages/mean gsm8k/response_length mmlu/unparsed rollout/ep_len_mean total_flos
time/total_timesteps time/iterations time_total_s time_elapsed timestamp best_loss_epoch
grad_acc_steps top_k top_p feature_map_mean return_code z_score anomaly_score neg_loss
reward_model/lr iou_threshold accuracy_gap throughput_std forward_pass mixed_precision
mae/top1 attention_score fake_score 1-ssim val/1-acc -elbo accuracy_degradation reward_hacking_rate
failures_per_hour oom_per_hour first_success_step error_reduction cost_savings error_free_rate
brier_skill_score time_alive losses/clipfrac
"""


def test_real_names_go_the_right_way_or_none():
    expected = {
        name: (mode, best, step)
        for names, mode, best, step in (
            (HIGHER, "max", 3, 1),
            (LOWER, "min", 1, 0),
            (NEITHER, None, None, None),
        )
        for name in names.split()
    }
    with otel_ml.init() as ctx:
        for step, value in enumerate([1, 3, 2]):
            ctx.report(dict.fromkeys(expected, value), step=step)

    rows = otel_ml.read().summary().to_pylist()

    assert {row["name"]: (row["mode"], row["best"], row["best_step"]) for row in rows} == expected
    assert {(row["min"], row["max"], row["last"]) for row in rows} == {(1, 3, 2)}


@pytest.fixture
def sweep():
    for trial, values in {"a": [5, 2], "b": [0, 3], "c": [4, 1]}.items():
        with otel_ml.init("e", trial, sample_interval_s=0) as ctx:
            for step, value in enumerate(values):
                ctx.report({"pass@1": value, "my margin": value, "epoch": step}, step=step)


def order(*options):
    return "".join(row["trial"] for row in run("ls", "--json", *options).json())


def test_an_unknown_name_has_no_best_anywhere_and_the_fix_is_given(sweep):
    listed, shown = run("ls", "-m", "my margin", "-m", "epoch"), run("show", "a")
    exported = csv.DictReader(io.StringIO(run("export", "--table", "summary").out))

    assert listed.line("trial")[-2:] == ["last", "last"] and listed.line("a")[-2:] == ["2", "1"]
    assert "No best for 'my margin'." in listed.out and "--mode 'my margin=max'" in listed.out
    assert ["epoch", "1", "-", "-", "2"] in map(str.split, shown.out.splitlines())
    assert "init(modes={'my margin': 'max'})" in shown.out
    assert {row["name"] for row in exported if row["best"] or row["mode"]} == {"pass@1"}
    ranked = run("sql", "select distinct name from summary where best is not null", "--json")
    assert ranked.json() == [{"name": "pass@1"}]


def test_sorting_ranks_only_where_the_direction_is_known(sweep):
    assert order("--sort", "pass@1") == "acb"
    assert order("--sort", "my margin", "--mode", "my margin=min") == "bca"
    assert order("--sort", "my margin") == "cab"
    assert "last value, lowest first. No best" in run("ls", "--sort", "my margin").err
    assert not run("ls", "--sort", "pass@1").err


def test_one_trial_that_gives_the_direction_ranks_the_others_too(sweep):
    for trial, modes in (("d", {"my margin": "max"}), ("e", None)):
        with otel_ml.init("e", trial, modes=modes) as ctx:
            ctx.report({"my margin": 4.5 if modes else -1})

    assert order("--sort", "my margin") == "adcbe"
    assert run("ls", "-m", "my margin").line("a")[-2:] == ["2", "5"]
