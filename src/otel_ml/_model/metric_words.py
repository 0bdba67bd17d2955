"""The words that say which way a metric is better. `names.known_mode` weighs them.

Each pattern is for a name in lower case, with single spaces between its words and numbers, `at` for
`@`, and `/` as a word: `val/mAP@50` is `val / m ap at 50`.
"""

import re


def _any_of(*alternatives: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![^ ])(?:{'|'.join(alternatives)})(?![^ ])")


# Names whose capitals do not begin words.
ODDLY_CASED = re.compile(r"IoU|CIDEr|chrF|ChrF|nDCG|SQuAD|FLOPs|BoolQ|HellaSwag|WinoGrande|AuPR")

# Phrases in which a word below has another sense.
MISLEADING = _any_of(
    "(feature|attention|attn|depth|heat) maps?|(mixed|half|full) precision|return code",
    "reward model|time series|len(gth)? (norm[a-z]*|controlled)|n (shot|gram)",
    "((?<=dice )|(?<=jaccard )|(?<=iou )|(?<=corr )|(?<=correlation ))coef[a-z]*",
)

LOWER = _any_of(
    "loss(es)?|(m?log|val|train|test)loss|nll|ce|bce|xent|cross ?entropy",
    "neg(ative)? log likelihood",
    "perplexity|ppl|bp[bcd]|bits per [a-z]+|kld|(kl|js) div(ergence)?|regret|cost|hallucination",
    "err(ors?)?|n?r?msl?e|mae|[sw]?mape|abs rel|epe|mpjpe|ade(?! 20)|fde|crps|brier|ece|hinge",
    "[wcdet]er|fpr|fnr|false (positive|negative|alarm) rate|(failure|miss) rate|mcd|min dcf",
    "s?fid|kid|fvd|fad|lpips|niqe|brisque|frechet|hausdorff|hd 95|chamfer|davies bouldin",
    "(edit|hamming|levenshtein|inception|wasserstein) distance|toxicity|word info(rmation)? lost",
)
MAYBE_LOWER = _any_of("[a-z]+loss(es)?|kl|dist(ance)?")
HIGHER = _any_of(
    "(val|train|test)?acc|accuracy|accuracies|f 1|f ?(beta|measure|score)",
    "precision|recall|sensitivity|specificity",
    "auc|auroc|auprc|aupr|aucpr|m?ap|mar|ar (at )?[0-9]+|nds|pq|mota|hota|idf 1|pck",
    "mcc|matthews|kappa|r 2|r squared|explained var(iance)?|pearsonr?|spearmanr?|kendall",
    "(sacre)?bleu|bleurt|rouge(l|lsum)?|meteor|cider|chrf|spice|mauve|(bert|clip)score",
    "exact ?match|em|pass (at|rate|k)|(maj|cons|hr|r|p) at|hits? (at|rate)|ndcg|mrr",
    "win ?rate|elo|success|solve rate|psnr|pesq|e?stoi|(si)?s[dn]ri?|mos|tpr|true positive rate",
    "signal (to )?(noise|distortion) ratio|panoptic quality|normalized dcg|prc|qwk",
)
# Better when higher, unless it is what a loss or an error is of: `dice_loss`, `fid_score`.
HIGHER_BY_ITSELF = _any_of(
    "rewards?|rew|returns?|[mg]?iou|dice|jaccard|(ms)?ssim|top [0-9]+",
    "log ?likelihood|elbo|silhouette|(structural|cosine) similarity|mean io u",
)
LOSS = _any_of("loss(es)?|err(ors?)?")
# Many things are scored that are not better when higher, such as attention and anomalies.
PLAIN_SCORE = re.compile(
    r"(^|/ |\b(train|val|valid|validation|eval|test|dev|cv|mean|avg|average|best|final|total"
    r"|overall|episode|game|normalized|bert|clip|comet|inception) )scores?\b"
)
# As a name's last part. Before that, it only says where something else was measured.
BENCHMARK = _any_of(
    "c?mmlu|mmmu|hellaswag|winogrande|arc (easy|challenge|e|c)|piqa|siqa|boolq|copa|sciq|lambada",
    "openbook ?qa|trivia ?qa|truthful ?qa|commonsense ?qa|gpqa|bbh|agi ?eval|if ?eval|squad",
    "gsm 8 k|math 500|aime|human ?eval|mbpp|(swe|mt|live ?code) ?bench|alpaca ?eval|(super)?glue",
)
SPEED = _any_of(
    "per (s|sec|second|minute|hour)|(tokens?|toks?|samples|imgs?|images|steps|it) / (s|sec)",
    "(tokens?|toks?|samples|imgs?) sec|throughput|goodput|[fstwq]ps|mfu|hfu|tflops?",
)
DURATION = _any_of(
    "time|timing|runtime|latency|duration|ttft",
    "(s|secs?|seconds|ms) (per|/) (it|iter|iteration|step|batch|epoch|sample|token)",
)
RUNNING_TOTAL = _any_of(
    "total|elapsed|wall|since|remaining|eta|start|end|unix|survival",
    "(time)?steps|iterations|episodes|epochs|(?<!per )(tokens?|samples?)",
)

# Figures about a measure, which do not share its direction: `reward_std`, `best_loss_epoch`.
SPREAD = _any_of(
    "std|stdev|stddev|stderr|(?<!explained )var(iance)?|sem(?! seg)|ci|standard (error|deviation)"
)
STATISTIC = _any_of(
    "count|num|n|size|support|delta|diff|gap|change|drop|improvement|slope|since|patience",
    "degradation|reduction|savings?|gain|increase|decrease|free(?= (rate|ratio))|skill|first|alive",
    "best( [^ ]+)* (epoch|step|iter)|(epoch|step|iter) (of|at) best|steps|epochs",
    "neg(?! log likelihood)|negative(?! (log likelihood|rate))|inv|inverse|minus",
)
MISHAP = _any_of("fail(ures|ed|s)|ooms?|crash(es)?|restarts?|retries|timeouts?|hacking")
# For the name as it is given: `1-ssim`, `val/-elbo`.
REVERSED = re.compile(r"(?:^|[/(_ ])1 ?- ?[A-Za-z]|(?:^|/)-[A-Za-z]")
# What may stand beside a measure without being one: `loss_scale`, `rewards/rejected`.
SETTING = _any_of(
    "weights?|coeff?|coefficient|lambda|alpha|(?<!f )beta|gamma|scale|scaler|factor|thresh(old)?",
    "lr|learning rate|temperature|target|baseline|grad|gradient|(?<!cross )entropy|kl(?! div)",
    "len|length|tokens|samples|(?<!noise )(?<!distortion )ratio|(clip)?frac|fraction",
    "penalty|rejected|attack",
)
# scikit-learn negates its errors so that higher is better.
NEGATED_ERROR = re.compile(r"\bneg ((root )?mean|median|max|log loss|brier)\b")
